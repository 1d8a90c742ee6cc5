"""The options that users may give, with their defaults and checks. `--help` reads them, so none imports NumPy."""
