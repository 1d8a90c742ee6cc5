pytest_plugins = ["tests.support.fixtures"]  # at the root, so that the plugins' tests have them too
