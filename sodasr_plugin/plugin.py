"""Registers the plugin's components with BasicSR, and wraps its option parser."""

from basicsr.models.base_model import BaseModel
from basicsr.utils import FileClient, registry

from sodasr_plugin.compat import register_entries
from sodasr_plugin.data.datasets import PairedPhotoDataset, UnlabeledImageDataset
from sodasr_plugin.data.lmdb_backend import SharedLmdbBackend
from sodasr_plugin.evaluation.metrics import calculate_consistency, calculate_dists, calculate_lpips, calculate_texture
from sodasr_plugin.launch import script
from sodasr_plugin.losses.perceptual import DISTSLoss, LPIPSLoss
from sodasr_plugin.losses.texture import GridLoss, TextureLoss
from sodasr_plugin.networks.checkpoint import enable_legacy_checkpoints
from sodasr_plugin.networks.spandrel_arch import SpandrelArch
from sodasr_plugin.soda.discriminator import HighBandDiscriminator
from sodasr_plugin.soda.losses import RectifiedL1Loss, VGGPerceptualLoss, WaveletHighLoss, WaveletLowLoss
from sodasr_plugin.soda.model import SODAModel
from sodasr_plugin.soda.wat import WATArch

register_entries(registry.ARCH_REGISTRY, WATArch, HighBandDiscriminator, SpandrelArch)
register_entries(registry.DATASET_REGISTRY, UnlabeledImageDataset, PairedPhotoDataset)
register_entries(registry.LOSS_REGISTRY, RectifiedL1Loss, VGGPerceptualLoss, WaveletLowLoss, WaveletHighLoss)
register_entries(registry.LOSS_REGISTRY, LPIPSLoss, DISTSLoss, TextureLoss, GridLoss)
register_entries(registry.METRIC_REGISTRY, calculate_lpips, calculate_dists, calculate_texture, calculate_consistency)
register_entries(registry.MODEL_REGISTRY, SODAModel)
FileClient._backends["lmdb"] = SharedLmdbBackend
script.install()
enable_legacy_checkpoints(BaseModel)
