"""The first release's path to the options of a request, which are declared in `runtime_core.options`."""

from runtime_core.options.generation import GenerationOptions, Options, check_options

__all__ = ["GenerationOptions", "Options", "check_options"]
