"""NumPy code to FunctionDef, and the function objects that a runtime accepts."""
