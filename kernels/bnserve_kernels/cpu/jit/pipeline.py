"""Numba's compiler, cut down to what the kernels need, which spares much of its time.

Numba's own makes machine code of every function, even of one that is only ever pasted into others,
and optimizes each three times. Its passes for closures, arrays and reference counts find nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen, compiler, compiler_machinery, registry, typed_passes, untyped_passes

_CPU = registry.cpu_target.target_context
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Optimizes a function once, with all that it inlines."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(_CPU.target_data)

    def _optimize_final_module(self) -> None:
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_interleaving = False
        builder = llvm.create_pass_builder(self._codegen._tm, tuning)
        self._passes(builder).run(self._final_module, builder)

    def _passes(self, builder: Any) -> Any:
        return builder.getModulePassManager()


class _InlineLibrary(_Library):
    """Only tidies a function, so that the constants of each call can fold its branches away."""

    def _passes(self, builder: Any) -> Any:
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        return passes

    def _finalize_final_module(self) -> None:
        self._finalized = True


class Compiler(compiler.CompilerBase):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        library = _InlineLibrary if self.state.flags.no_compile else _Library
        self.state.library = library(_CPU.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        passes = compiler_machinery.PassManager("kernels")
        for step in _PASSES:
            passes.add_pass(step)
        passes.finalize()
        return [passes]


def compile_inline(function: Callable[..., Any], parameters: Sequence[Any]) -> Any:
    """Compile `function` as far as LLVM's instructions, for its callers to paste."""
    flags = compiler.Flags()
    flags.error_model, flags.boundscheck, flags.forceinline = "numpy", False, True
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    return compiler.compile_extra(
        _CPU.typing_context, _CPU, function, parameters, None, flags, {}, pipeline_class=Compiler
    )
