from gpuffn.cli import main

main()
