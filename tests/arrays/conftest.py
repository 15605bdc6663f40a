from tests.kernels.conftest import poison_and_guards  # noqa: F401 (a fixture)
