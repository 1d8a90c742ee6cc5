"""The option `--plugin`, with which the matrix runs only the tests that an installed plugin can affect."""

# These list the installed plugins, or let `auto` choose among them.
_MODULES_THAT_SEE_PLUGINS = {"test_cli.py", "test_decomposition.py", "test_discovery.py", "test_placement.py"}


def pytest_addoption(parser):
    parser.addoption("--plugin", metavar="NAME", help="run only the tests that this installed plugin can affect")


def pytest_collection_modifyitems(config, items):
    if plugin := config.getoption("plugin"):
        config.hook.pytest_deselected(items=[item for item in items if not _involves(plugin, item)])
        items[:] = [item for item in items if _involves(plugin, item)]


def _involves(plugin, item):
    if "backend" in item.fixturenames and item.callspec.params["backend"] == plugin:
        return True
    is_its_own = item.path.is_relative_to(item.config.rootpath / "plugins" / plugin)
    return is_its_own or item.path.name in _MODULES_THAT_SEE_PLUGINS
