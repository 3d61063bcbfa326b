"""A loader for the tests. ComfyUI knows models by their shapes, so it loads no miniature itself."""

import folder_paths
import torch
from comfy import latent_formats, lora, model_base, model_patcher, supported_models_base, utils
from comfy.patcher_extension import PatcherInjection, WrapperExecutor, WrappersMP, get_all_wrappers

from prss import testbed


class Denoiser(torch.nn.Module):
    dtype = torch.float32

    def __init__(self, pipe):
        super().__init__()
        self.unet = pipe.unet

    def forward(self, x, timesteps, context, transformer_options, **others):
        """Through the wrappers, as ComfyUI's own models go."""
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        executor = WrapperExecutor.new_class_executor(self.predict, self, wrappers)
        return executor.execute(x, timesteps, context, transformer_options)

    def predict(self, x, timesteps, context, options):
        return self.unet(x, timesteps, context).sample


class FlowDenoiser(torch.nn.Module):
    dtype = torch.float32

    def __init__(self, pipe):
        super().__init__()
        self.transformer, self.kind = pipe.transformer, type(pipe)

    def forward(self, x, timesteps, context, y, **others):
        rows, columns = x.shape[2] // 2, x.shape[3] // 2
        (predicted,) = self.transformer(
            hidden_states=self.kind._pack_latents(x, *x.shape),
            timestep=timesteps,
            encoder_hidden_states=context,
            pooled_projections=y,
            txt_ids=torch.zeros(context.shape[1], 3),
            img_ids=self.kind._prepare_latent_image_ids(1, rows, columns, x.device, x.dtype),
            return_dict=False,
        )
        return self.kind._unpack_latents(predicted, *x.shape[2:], 1)


class Model(model_base.BaseModel):
    def encode_adm(self, **conditions):
        return conditions.get("pooled_output")


class Clip:
    def __init__(self, pipe):
        self.pipe = pipe

    def tokenize(self, text):
        return text

    def encode_from_tokens_scheduled(self, text):
        if hasattr(self.pipe, "unet"):
            return [[self.pipe.encode_prompt(text, "cpu", 1, False)[0], {}]]
        tokens, pooled, _ = self.pipe.encode_prompt(text, None, max_sequence_length=16)
        return [[tokens, {"pooled_output": pooled}]]


class Vae:
    def __init__(self, pipe):
        self.vae = pipe.vae

    def decode(self, latents):
        return (self.vae.decode(latents).sample / 2 + 0.5).clamp(0, 1).movedim(1, -1)

    def encode(self, images):
        return self.vae.encode(images.movedim(-1, 1) * 2 - 1).latent_dist.mean


class TestbedLoader:
    FUNCTION, RETURN_TYPES = "load", ("MODEL", "CLIP", "VAE")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"flow": ("BOOLEAN",)}}

    def load(self, flow):
        pipe = testbed.load_flow_pipeline() if flow else testbed.load_pipeline()
        config = supported_models_base.BASE({"disable_unet_model_creation": True})
        config.latent_format = latent_formats.LatentFormat()
        config.latent_format.scale_factor = pipe.vae.config.scaling_factor
        config.sampling_settings = {"shift": 0.0}
        kinds = model_base.ModelType
        model = Model(config, kinds.FLUX if flow else kinds.V_PREDICTION)
        model.diffusion_model = (FlowDenoiser if flow else Denoiser)(pipe)
        cpu = torch.device("cpu")
        return model_patcher.ModelPatcher(model, cpu, cpu), Clip(pipe), Vae(pipe)


class Hook:
    """With the attributes of newer ComfyUI's BypassForwardHook."""

    def __init__(self, layer, adapter, multiplier):
        self.layer, self.adapter, self.multiplier = layer, adapter, multiplier
        self.original_forward, adapter.multiplier = None, multiplier

    def forward(self, x):
        up, down = (each.float() for each in self.adapter.weights[:2])
        change = torch.tensordot(up.flatten(1), down, 1)
        if change.ndim == 4:
            added = torch.conv2d(x, change, None, self.layer.stride, self.layer.padding)
        else:
            added = x @ change.T
        return self.original_forward(x) + self.adapter.multiplier * added

    def inject(self, patcher):
        self.original_forward, self.layer.forward = self.layer.forward, self.forward

    def eject(self, patcher):
        vars(self.layer).pop("forward", None)


class BypassLoader:
    """Stands in for LoraLoaderBypassModelOnly, which the ComfyUI under test may predate."""

    FUNCTION, RETURN_TYPES = "load", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        inputs = {"model": ("MODEL",), "lora_name": ("STRING",), "strength_model": ("FLOAT",)}
        return {"required": inputs}

    def load(self, model, lora_name, strength_model):
        weights = utils.load_torch_file(folder_paths.get_full_path("loras", lora_name))
        adapters = lora.load_lora(weights, lora.model_lora_keys_unet(model.model, {}))
        hooks = [
            Hook(model.model.get_submodule(name.removesuffix(".weight")), each, strength_model)
            for name, each in adapters.items()
        ]
        model = model.clone()
        model.set_injections("bypass_lora", [PatcherInjection(x.inject, x.eject) for x in hooks])
        return (model,)


NODE_CLASS_MAPPINGS = {"TestbedLoader": TestbedLoader, "BypassLoader": BypassLoader}
