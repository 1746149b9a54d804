# Test the result of soda_rcan.yml with stock BasicSR:
#   python basicsr/test.py -opt options/test_rcan.yml
name: test_soda_rcan
model_type: SRModel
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
  type: RCAN
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 32
  num_group: 2
  num_block: 3
  squeeze_factor: 8
  upscale: 4

path:
  pretrain_network_g: experiments/soda_rcan/models/net_g_latest.pth
  strict_load_g: true

val:
  save_img: true
  suffix: ~
  metrics:
    psnr: {type: calculate_psnr, crop_border: 4, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 4, test_y_channel: true}
