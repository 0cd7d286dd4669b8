"""The test double of the functions that CuPy has after SciPy's."""
