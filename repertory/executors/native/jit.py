"""Compiles a module to machine code, which is shared while it is in use and freed afterwards."""

from __future__ import annotations

import hashlib
import os
import weakref
from typing import Any

import llvmlite.binding as llvm

from repertory.executors.compiler_thread import compiler
from repertory.executors.native.modules import Module
from repertory.executors.native.target import Target

# A child that was forked in the middle of a call to LLVM would wait for that call for ever.
_llvm_lock = llvm.ffi.lib._lock
os.register_at_fork(
    before=_llvm_lock.__enter__,
    after_in_parent=_llvm_lock.__exit__,
    after_in_child=_llvm_lock.__exit__,
)


class Library:
    """Its addresses are good for as long as it lives. A permanent one outlasts the interpreter."""

    def __init__(self, module: Module, exports: list[str], *, permanent: bool = False) -> None:
        context = llvm.create_context()  # Constants and types stay in their context until it goes.
        machine = target_machine(module.target)
        parsed = optimized(module, machine, context)
        engine = llvm.create_mcjit_compiler(parsed, machine)
        engine.finalize_object()
        self.addresses: dict[str, int] = {
            name: engine.get_function_address(name) for name in exports
        }
        if permanent:
            engine.detach()
            context.detach()
        else:
            weakref.finalize(self, compiler.submit, _free, engine, context).atexit = False


def _free(engine: Any, context: Any) -> None:
    engine.close()
    context.close()


def target_machine(target: Target) -> Any:
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def optimized(module: Module, machine: Any, context: Any) -> Any:
    """The code is vectorised already, so a few clean-ups give all that `-O2` would."""
    parsed = llvm.parse_assembly(module.text(), context)
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_always_inliner_pass()
        passes.add_simplify_cfg_pass()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(parsed, builder)
    return parsed


live_libraries: weakref.WeakValueDictionary[tuple[Target, bytes], Library]
live_libraries = weakref.WeakValueDictionary()


def load(module: Module, exports: list[str]) -> Library:
    key = (module.target, hashlib.sha256(module.text().encode()).digest())
    if (library := live_libraries.get(key)) is None:
        library = live_libraries[key] = Library(module, exports)
    return library
