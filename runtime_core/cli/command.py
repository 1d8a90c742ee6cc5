"""The classes of the commands that take a model. They bring other tools' flags and variables to Typer's parser."""

import math
import os
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from runtime_core.cli import terminal
from runtime_core.cli.spellings import Line, respell


class ModelCommand(TyperCommand):
    most_models: float = 1

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name: not (option.is_flag or option.count)
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for name in (*option.opts, *option.secondary_opts)
        }
        if ctx.resilient_parsing:  # for completion, which must neither print nor read
            return super().parse_args(ctx, args)
        line = respell(args, takes_value, most_models=self.most_models)
        for note in line.notes:
            terminal.note(note)
        return self._parse(ctx, line)

    def _parse(self, ctx: Any, line: Line) -> list[str]:
        return super().parse_args(ctx, [*line.options, "--", *line.models, *line.positionals])


class ServeCommand(ModelCommand):
    most_models = math.inf

    def _parse(self, ctx: Any, line: Line) -> list[str]:
        from runtime_core.cli.variables import settings_in

        if line.flags.intersection(ctx.help_option_names):
            return super()._parse(ctx, line)
        settings = settings_in(os.environ, line)
        ctx.default_map = {name: setting.value for name, setting in settings.items()}

        def variable_of(name: str | None) -> str | None:
            source = ctx.get_parameter_source(name)
            return settings[name].variable if name in settings and source and source.name == "DEFAULT_MAP" else None

        try:
            rest = super()._parse(ctx, line)
        except typer.BadParameter as error:
            error.param_hint = (error.param and variable_of(error.param.name)) or error.param_hint
            raise
        if used := list(filter(None, map(variable_of, settings))):
            terminal.note(f"note: using {', '.join(used)} from the environment")
        return rest
