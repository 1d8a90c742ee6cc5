# At the root, so that the plugins' tests have them too.
pytest_plugins = ["tests.support.fixtures", "tests.support.selection"]
