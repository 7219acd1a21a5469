"""Runs a WASI program under wasmtime. Usage: run_wasi.py PROGRAM [ARGUMENT ...]"""

import sys

import wasmtime


def run(arguments: list[str]) -> int:
    wasi = wasmtime.WasiConfig()
    wasi.argv = arguments
    wasi.inherit_stdout()
    wasi.inherit_stderr()
    store = wasmtime.Store()
    store.set_wasi(wasi)
    linker = wasmtime.Linker(store.engine)
    linker.define_wasi()
    instance = linker.instantiate(store, wasmtime.Module.from_file(store.engine, arguments[0]))
    try:
        instance.exports(store)["_start"](store)
    except wasmtime.ExitTrap as trap:
        return trap.code
    return 0


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
