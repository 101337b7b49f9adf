"""The routes, a module for each subject. They carry JSON to and from code that the CLI calls too."""

from typing import Protocol

from flask import Flask

from gpucast_data.schema.json_schema import Schema
from gpucast_service.context import ServiceContext
from gpucast_service.routes import cluster, health, kubernetes, llmd, observations, page, plan, predict, rank


class Routes(Protocol):
    def register(self, app: Flask, context: ServiceContext) -> None: ...

    def paths(self) -> dict[str, Schema]:
        """Its entries under the OpenAPI document's ``paths``."""


ROUTES: tuple[Routes, ...] = (predict, plan, cluster, health, rank, kubernetes, llmd, observations, page)
