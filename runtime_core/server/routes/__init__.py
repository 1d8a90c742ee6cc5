"""The routes, in a module for each API that they follow."""

from typing import Annotated

from fastapi import Depends, Request

from runtime_core.server.service import Service


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_service)]
