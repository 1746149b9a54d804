# SODA-SR as published, on the full-size network. Eight GPUs make the published batch of 32:
#   torchrun --nproc-per-node 8 basicsr/train.py -opt options/paper/soda_rcan.yml
# Lines marked "ours" fill in what the paper and its released configuration leave open.
name: paper_rcan
model_type: SODAModel
scale: 4
num_gpu: auto
manual_seed: 0
precision: auto  # ours; the authors used fp32

datasets:
  train:
    name: sony
    type: UnlabeledImageDataset
    dataroot_lq: datasets/DRealSR/sony/train_LR
    lq_size: 48
    pool_megapixels: 1000
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  val:
    name: sony
    type: PairedPhotoDataset
    dataroot_lq: datasets/DRealSR/sony/test_LR
    dataroot_gt: datasets/DRealSR/sony/test_HR

network_g:
  type: RCAN
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 64
  num_group: 10
  num_block: 20
  squeeze_factor: 16
  upscale: 4

network_wat:
  type: WATArch
  levels: [1, 2, 3, 4]
  num_heads: 6
  num_points: 4
  mlp_ratio: 4
  dropout: 0.25

network_d:
  type: HighBandDiscriminator  # ours

path:
  pretrain_network_g: pretrained/rcan_panasonic_x4.pth

train:
  total_iter: 250000  # ours: one more stage after the last milestone
  optim_g: {type: Adam, lr: 2.0e-6}
  optim_wat: {type: Adam, lr: 1.0e-4}  # ours
  optim_d: {type: Adam, lr: 1.0e-4}  # ours
  scheduler: {type: MultiStepLR, milestones: [50000, 100000, 150000, 200000], gamma: 0.5}
  ema_decay: 0.999
  ema_start: 1000
  wat_probability: 0.5
  teacher:
    views: 8
    uncertainty: gumbel
    passes: 5
    tau: 0.1
    alpha: 4.0e-4
    beta: 1.5
  pixel_opt: {type: RectifiedL1Loss, loss_weight: 1}
  perceptual_opt:
    type: VGGPerceptualLoss
    loss_weight: 0.01
    vgg_type: vgg19
    layer_weights: {conv1_2: 0.1, conv2_2: 0.1, conv3_4: 1, conv4_4: 1, conv5_4: 1}
  low_freq_opt: {type: WaveletLowLoss, loss_weight: 0.1, wavelet: haar}
  high_freq_opt: {type: WaveletHighLoss, loss_weight: 0.005, wavelet: haar}  # the weight is ours

val:
  val_freq: 5000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 4, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 4, test_y_channel: true}
    lpips: {type: calculate_lpips, better: lower}

logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  use_tb_logger: true
