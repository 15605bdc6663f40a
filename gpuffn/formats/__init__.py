"""Weight dtypes: their layouts, and packing and quantizing on the host."""
