"""Runs products on an engine's own ggml, in this process, with and without eke's kernels."""

import ctypes
import os
import time
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

from eke.attention import library_path

F32, I32 = 0, 26
_CPU, _WEIGHTS = 0, 1


class _Arena(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("without_data", c_bool))


_P = c_void_p
_FUNCTIONS = {
    "init": (_P, _Arena),
    "free": (None, _P),
    "new_tensor_3d": (_P, _P, c_int, c_int64, c_int64, c_int64),
    "mul_mat": (_P, _P, _P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "backend_load": (_P, c_char_p),
    "backend_dev_by_type": (_P, c_int),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_dev_backend_reg": (_P, _P),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_cpu_buffer_type": (_P,),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_set_usage": (None, _P, c_int),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_free": (None, _P),
}


class Ggml:
    """Only one can be made in a process, since the kernels stay loaded."""

    def __init__(self, engine, threads, library=None):
        found = ctypes.CDLL(str(engine.path / "libggml.so"), ctypes.RTLD_GLOBAL)
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(found, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self.threads, self.device = threads, self.backend_dev_by_type(_CPU)
        self.stock = self.open_backend()  # before the kernels are there to wrap it
        extra = self._lookup("dev_get_extra_bufts", ctypes.POINTER(_P), _P)(self.device)
        self.repacking = extra[0]
        os.environ.update(EKE_OPS="all", EKE_COPY_MIB="4096")
        assert self.backend_load(os.fsencode(library or library_path())), "the kernels were refused"

    def _lookup(self, name, *signature):
        registry = self.backend_dev_backend_reg(self.device)
        address = self.backend_reg_get_proc_address(registry, f"ggml_backend_{name}".encode())
        return ctypes.CFUNCTYPE(*signature)(address)

    def open_backend(self):
        backend = self.backend_dev_init(self.device, None)
        self._lookup("set_n_threads", None, _P, c_int)(backend, self.threads)
        return backend

    def tensors(self, stack, arrays, repacked=False, lasting=False):
        """For pairs of a type and a shape, with a numpy array each. `stack` frees them."""
        arena = self._arena(stack)
        made = [self.new_tensor_3d(arena, kind, *shape) for kind, shape, _ in arrays]
        buffer = self._allocate(stack, arena, self.repacking if repacked else None)
        if lasting:  # which lets the kernels keep a copy
            self.backend_buffer_set_usage(buffer, _WEIGHTS)
        for tensor, (_, _, array) in zip(made, arrays, strict=True):
            self.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
        return made

    def timer(self, stack, backend, products):
        """A function that runs the products, each of two or three tensors, and returns seconds."""
        arena = self._arena(stack)
        graph = self.new_graph(arena)
        for inputs in products:
            multiply = self.mul_mat if len(inputs) == 2 else self.mul_mat_id
            self.build_forward_expand(graph, multiply(arena, *inputs))
        self._allocate(stack, arena)

        def run():
            began = time.perf_counter()
            assert self.backend_graph_compute(backend, graph) == 0
            return time.perf_counter() - began

        run()
        return run

    def _arena(self, stack):
        arena = self.init(_Arena(1 << 20, None, True))
        stack.callback(self.free, arena)
        return arena

    def _allocate(self, stack, arena, kind=None):
        kind = kind or self.backend_cpu_buffer_type()
        buffer = self.backend_alloc_ctx_tensors_from_buft(arena, kind)
        stack.callback(self.backend_buffer_free, buffer)
        return buffer
