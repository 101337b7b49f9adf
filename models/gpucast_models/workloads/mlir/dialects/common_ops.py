"""Rules that the dialects share: constants, elementwise ops, views and data movement."""

from dataclasses import replace

import numpy as np

from gpucast_data.mlir import Splat
from gpucast_models.ops.graph import Role
from gpucast_models.workloads.mlir.dialects.op_site import OpSite, Tensors, rule
from gpucast_models.workloads.mlir.tracing.arithmetic import COSTS, body_cost, canonical
from gpucast_models.workloads.mlir.tracing.result_shapes import result_shape, segments
from gpucast_models.workloads.mlir.tracing.values import Tensor, immediate, is_square

_STORES = ("util.global.store", "util.global.store.indirect", "ml_program.global_store")
# For each op that writes a part of an operand: the positions of that operand, and of what is written.
_UPDATES = {
    "stablehlo.dynamic_update_slice": (0, 1),
    "tosa.scatter": (0, 2),
    **dict.fromkeys(("iree_linalg_ext.scatter", "tm_tensor.scatter"), (-1, 0)),
    **dict.fromkeys(("tensor.insert_slice", "tensor.insert", "tensor.parallel_insert_slice"), (1, 0)),
    **dict.fromkeys(("memref.store", "affine.store", "vector.transfer_write", "vector.store"), (1, 0)),
}


@rule(*COSTS)
def _elementwise(site: OpSite) -> Tensors:
    if site.op.name == "stablehlo.convert" and site.args[0].type.element == site.op.results[0].type.element:
        return site.args
    return site.elementwise(COSTS[canonical(site.op.name)])


@rule("stablehlo.constant arith.constant tosa.const chlo.constant flow.tensor.constant complex.constant")
def _constant(site: OpSite) -> Tensors:
    (result,) = site.results
    value = site.attributes.get("value", site.attributes.get("values"))
    if isinstance(value, Splat) or (isinstance(value, list) and len(set(value)) == 1):
        return [immediate(result.type, result.shape)]
    result.buffer.constant = True
    result.buffer.causal = result.type.bits == 1 and is_square(result)
    return [result]


@rule("util.unfoldable_constant")
def _state(site: OpSite) -> Tensors:
    """A value that is in memory from the start, and that the compiler does not know."""
    site.tracer.state += site.results
    return site.tracer.state[-1:]


@rule(
    "util.global.load util.global.load.indirect ml_program.global_load ml_program.global_load_const",
    "memref.get_global",
)
def _global(site: OpSite) -> Tensors:
    tracer, name = site.tracer, site.attributes.get("global", site.attributes.get("name"))
    stores = (op for op in tracer.program.module.walk() if op.name in _STORES)
    changes = str(name) in tracer.once(_STORES, lambda: {str(op.attributes.get("global")) for op in stores})
    load = _state if changes else _constant
    tensor = tracer.once((_global, str(name) if name else site.op), lambda: load(site)[0])
    return [replace(tensor) if changes else tensor]


@rule(*_STORES, "bufferization.materialize_in_destination", "memref.copy")
def _copy(site: OpSite) -> Tensors:
    target = site.args[1].buffer if len(site.args) > 1 else None
    site.emit(Role.MAP, site.args[:1], [site.args[0].like()], effect=True, overwrites=target)
    return site.args[-1:]


@rule(
    "tensor.empty bufferization.alloc_tensor flow.tensor.empty ub.poison llvm.mlir.undef chlo.constant_like",
    "stablehlo.after_all stablehlo.create_token stablehlo.partition_id stablehlo.replica_id",
    "shape.cstr_broadcastable shape.cstr_eq shape.cstr_require shape.assuming_all shape.const_witness",
    "util.null util.global.address",
    "hal.devices.get hal.fence.create hal.fence.await hal.fence.signal hal.element_type",
    "hal.encoding_type hal.buffer_view.assert cf.assert memref.dealloc sdy.sharding_group",
    "gpu.barrier gpu.wait gpu.dealloc gpu.host_register gpu.host_unregister gpu.set_default_device",
)
def no_work(site: OpSite) -> Tensors:
    return [immediate(result.type, result.shape) for result in site.results]


@rule("memref.alloc memref.alloca gpu.alloc")
def _allocate(site: OpSite) -> Tensors:
    return site.results


@rule(
    "stablehlo.reshape stablehlo.dynamic_reshape tosa.reshape",
    "tensor.reshape tensor.collapse_shape tensor.expand_shape tensor.cast tensor.bitcast",
    "memref.cast memref.reshape memref.collapse_shape memref.expand_shape memref.subview memref.view",
    "memref.reinterpret_cast memref.transpose memref.memory_space_cast",
    "bufferization.to_tensor bufferization.to_buffer hal.tensor.import",
    "flow.tensor.reshape flow.tensor.bitcast quant.scast",
    "iree_tensor_ext.bitcast iree_tensor_ext.dispatch.tensor.load",
)
def view(site: OpSite) -> Tensors:
    return [Tensor(site.op.results[0].type, result_shape(site.op, 0, site.args), site.args[0].buffer)]


@rule(
    "stablehlo.copy tosa.identity sdy.sharding_constraint sdy.reshard sdy.propagation_barrier",
    "util.assume.int",
    "iree_tensor_ext.compute_barrier.start iree_tensor_ext.compute_barrier.end",
    "iree_tensor_ext.dispatch.workload.ordinal",
    "flow.dispatch.tie_shape flow.tensor.clone flow.tensor.transfer flow.tensor.tie_shape",
    "hal.tensor.barrier hal.tensor.alias hal.tensor.export hal.tensor.transients memref.assume_alignment",
    "builtin.unrealized_conversion_cast",
)
def same(site: OpSite) -> Tensors:
    if site.op.name == "hal.tensor.alias":
        # It is written into an argument.
        site.tracer.keep(site.args[:1])
    return site.args if len(site.args) >= len(site.op.results) else site.by_bytes()


@rule("stablehlo.optimization_barrier util.optimization_barrier")
def _barrier(site: OpSite) -> Tensors:
    """What follows a barrier is computed again, as jax.checkpoint needs. IREE's also keeps its operands."""
    if site.op.name.startswith("util."):
        site.tracer.keep(site.args)
    return [replace(arg) for arg in site.args]


@rule("stablehlo.get_dimension_size tensor.dim memref.dim hal.buffer_view.dim shape.dim tosa.dim")
def _dimension(site: OpSite) -> Tensors:
    named = [site.attributes[name] for name in ("dimension", "index", "axis") if name in site.attributes]
    at = named[0] if named else site.args[1].number()
    type = site.op.results[0].type
    return [immediate(type, (), None if at is None else np.array(site.args[0].shape[at]))]


@rule("shape.shape_of")
def _shape(site: OpSite) -> Tensors:
    shape = site.args[0].shape
    return [immediate(site.op.results[0].type, [len(shape)], np.array(shape, dtype=np.int64))]


@rule(
    "stablehlo.broadcast_in_dim stablehlo.dynamic_broadcast_in_dim stablehlo.broadcast stablehlo.transpose",
    "stablehlo.reverse stablehlo.pad stablehlo.dynamic_pad tosa.transpose tosa.reverse tosa.tile tosa.pad",
    "tensor.splat tensor.pad flow.tensor.splat",
)
def _layout(site: OpSite) -> Tensors:
    (result,) = site.results
    if "broadcast" in site.op.name and result.elements == site.args[0].elements:
        return [Tensor(result.type, result.shape, site.args[0].buffer)]
    if site.op.name == "tensor.pad":
        result.buffer.padded = site.args[0].buffer
    return site.emit(Role.LAYOUT)


@rule(
    "stablehlo.slice stablehlo.dynamic_slice stablehlo.real_dynamic_slice tensor.extract_slice tosa.slice",
    "flow.tensor.slice",
)
def _slice(site: OpSite) -> Tensors:
    end = site.op.operands[2].owner if site.op.name == "stablehlo.real_dynamic_slice" else None
    if end and end.name == "stablehlo.add" and end.operands[0] is site.op.operands[1]:
        # JAX writes the end as the start plus the size, and the start may depend on data.
        size = site.tracer.values[end.operands[1]]
        sizing = [site.args[0], immediate(size.type, size.shape, np.array(0)), size, site.args[3]]
        return site.emit(Role.LAYOUT, results=site.results_for(sizing), picks=True)
    return site.emit(Role.LAYOUT, picks=True)


@rule(
    "stablehlo.gather stablehlo.dynamic_gather stablehlo.torch_index_select tosa.gather",
    "tensor.gather tensor.extract memref.load affine.load vector.transfer_read vector.load",
    "iree_linalg_ext.gather",
)
def _gather(site: OpSite) -> Tensors:
    return site.emit(Role.MAP, picks=True)


@rule(
    "stablehlo.concatenate stablehlo.iota stablehlo.dynamic_iota tensor.concat tensor.from_elements",
    "tosa.concat tosa.resize linalg.pack linalg.unpack affine.apply affine.min affine.max",
)
def _move(site: OpSite) -> Tensors:
    return site.emit(Role.MAP)


@rule("tensor.generate stablehlo.map")
def _map_with_body(site: OpSite) -> Tensors:
    return site.elementwise(body_cost(site.op.body))


@rule(*_UPDATES)
def _update(site: OpSite) -> Tensors:
    target, source = _UPDATES[canonical(site.op.name)]
    results = site.update(target, site.args[source].elements)
    is_blank = site.args[target].buffer.positional or not site.args[target].buffer.bytes
    if is_blank:
        results[0].buffer.padded = site.args[source].buffer
    if is_blank and max(site.attributes.get("static_strides") or [1]) > 1:
        results[0].buffer.spread = site.args[source].shape
    return results


@rule("flow.tensor.update")
def _update_at_offsets(site: OpSite) -> Tensors:
    return site.update(0, segments(site.op, site.args)[3][0].elements)


@rule("stablehlo.tuple")
def _tuple(site: OpSite) -> Tensors:
    result = immediate(site.op.results[0].type, ())
    result.parts = site.args
    return [result]


@rule("stablehlo.get_tuple_element")
def _tuple_element(site: OpSite) -> Tensors:
    return [site.args[0].parts[site.attributes["index"]]]
