"""Asks llama.cpp's RPC servers which devices they have."""

import re

from eke.engine.args.command import check_supported
from eke.engine.binary.probe import Engine
from eke.engine.logs import server_log
from eke.engine.process.child import run
from eke.errors import BadInput, EngineError
from eke.settings import Settings

TIME_LIMIT = 15  # seconds


def rpc_devices(engine: Engine, servers: str) -> tuple[server_log.ListedDevice, ...]:
    """Returns devices named RPC0, RPC1 and so on, each described by its server's host:port."""
    check_supported(engine, Settings(rpc=servers))
    if not all(re.fullmatch(r"\S+:\d{1,5}", server) for server in servers.split(",")):
        raise BadInput(f"--rpc is {servers!r}. Write it as host:port,host:port.")
    argv = [str(engine.server), "--rpc", servers, "--list-devices"]
    process = run(argv, engine.env, f"asking the RPC servers {servers}", TIME_LIMIT)
    found = tuple(d for d in server_log.devices(process.log()) if d.name.startswith("RPC"))
    if silent := [s for s in servers.split(",") if s not in {d.description for d in found}]:
        named = [server for server in silent if server in server_log.cause(process.log())]
        raise EngineError(
            f"No RPC server of this llama.cpp's version answers at {', '.join(named or silent)}. "
            f"Start its rpc-server there. The log is {process.log_path}"
        )
    return found
