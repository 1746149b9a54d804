# Test the result of soda_swinir.yml with stock BasicSR:
#   python basicsr/test.py -opt options/test_swinir.yml
name: test_soda_swinir
model_type: SwinIRModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  test:
    name: demo
    type: PairedImageDataset
    dataroot_lq: examples/photos
    dataroot_gt: examples/truth
    io_backend: {type: disk}

network_g:
  type: SwinIR
  in_chans: 3
  img_size: 64
  embed_dim: 60
  depths: [6, 6, 6, 6]
  num_heads: [6, 6, 6, 6]
  upsampler: pixelshuffledirect
  window_size: 8
  mlp_ratio: 2
  upscale: 4

path:
  pretrain_network_g: experiments/soda_swinir/models/net_g_latest.pth
  strict_load_g: true

val:
  save_img: true
  suffix: ~
  metrics:
    psnr: {type: calculate_psnr, crop_border: 4, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 4, test_y_channel: true}
