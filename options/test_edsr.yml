# Test the result of soda_edsr.yml with stock BasicSR:
#   python basicsr/test.py -opt options/test_edsr.yml
name: test_soda_edsr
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
  type: EDSR
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 64
  num_block: 16
  res_scale: 1
  upscale: 4

path:
  pretrain_network_g: experiments/soda_edsr/models/net_g_latest.pth
  strict_load_g: true

val:
  save_img: true
  suffix: ~
  metrics:
    psnr: {type: calculate_psnr, crop_border: 4, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 4, test_y_channel: true}
