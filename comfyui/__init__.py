"""ComfyUI's entry point. The nodes are in the prss package, which its Python must have."""

try:
    from prss.comfyui.calibrate import Calibrate
    from prss.comfyui.check import CheckImages
    from prss.comfyui.guard import GuardModel
except ModuleNotFoundError as error:
    raise ImportError(
        "The prss nodes need prss. With ComfyUI's Python, run `python -m pip install .` in a clone "
        "of its repository."
    ) from error

NODE_CLASS_MAPPINGS = {
    "PrssGuard": GuardModel,
    "PrssCalibrate": Calibrate,
    "PrssCheck": CheckImages,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "PrssGuard": "Guard Against Copies (prss)",
    "PrssCalibrate": "Calibrate (prss)",
    "PrssCheck": "Check Against References (prss)",
}
