"""A query with images, as one whose prompts are longer and whose model encodes as it prefills."""

from dataclasses import replace

from gpucast_data.io.formatting import cell_text, counted
from gpucast_data.llm import resolve_model
from gpucast_data.llm.architecture import ImageLoad
from gpucast_data.llm.images import HOST_MS_A_MEGAPIXEL, encoded_image
from gpucast_data.llm.resolving import outer_config
from gpucast_data.queries.parsing import Asked
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_inference import IMAGE_FIELDS, MAX_TOKENS, LlmInference
from gpucast_models.workloads.llm_serving.answer import RequestImages
from gpucast_models.workloads.llm_serving.deployment import Deployment


def with_images_as_tokens(asked: Asked[LlmInference], *, local: bool) -> Asked[LlmInference]:
    query = asked.workload
    if not query.images:
        return asked
    model, outer = resolve_model(query.model, local=local), outer_config(query.model, local=local)
    each, encoder = encoded_image(model, outer, query.image_width, query.image_height, query.image_tokens)
    if (input_tokens := query.input_tokens + query.images * each) > MAX_TOKENS:
        raise InputError("images", f"With {each:,} tokens for each image, a prompt has over {MAX_TOKENS:,}.")
    load = ImageLoad(
        count=query.images,
        tokens_each=each,
        encoder=encoder,
        host_ms=HOST_MS_A_MEGAPIXEL * query.images * query.image_width * query.image_height / 1e6,
        message_tokens=input_tokens - query.system_prompt_tokens,
    )
    warnings = tuple(notice for notice in model.warnings if notice.code != "text_only")
    seeing = replace(model, images=load, warnings=warnings)
    unasked = {name: getattr(LlmInference, name) for name in IMAGE_FIELDS}
    return replace(asked, workload=replace(query, model=seeing, input_tokens=input_tokens, **unasked))  # type: ignore[arg-type]


def images_of(deployment: Deployment) -> RequestImages | None:
    if not (load := deployment.model.images):
        return None
    return {
        "tokens": load.count * load.tokens_each,
        "encoder_ms": deployment.encoder_ms,
        "host_ms": load.host_ms,
    }


def image_assumptions(deployment: Deployment) -> list[str]:
    if not (load := deployment.model.images):
        return []
    return [
        f"The input includes {counted(load.count, 'image')} of {load.tokens_each:,} tokens. If your "
        "processor has other limits, give image_tokens.",
        f"A request's images take {cell_text(deployment.encoder_ms)} ms of the encoder's kernels, while it "
        f"prefills, and {cell_text(load.host_ms)} ms of a host that has cores to spare.",
    ]
