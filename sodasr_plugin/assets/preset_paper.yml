# Every part of SODA-SR and none of ours, at the best settings that we found for a short run.
# options/paper/ has the published ones.
network_wat: {type: WATArch}
network_d: {type: HighBandDiscriminator}
train:
  warmup_iter: 10
  ema_decay: 0.992
  teacher: {views: 8, uncertainty: auto, passes: 2, tau: 1}
  pixel_opt: {type: RectifiedL1Loss, loss_weight: 1}
  perceptual_opt: {type: VGGPerceptualLoss, loss_weight: 0.001, vgg_type: vgg16, layer_weights: {conv1_2: 1, conv2_2: 1}}
  low_freq_opt: {type: WaveletLowLoss, loss_weight: 1.4, wavelet: db2, level: 3}
  high_freq_opt: {type: WaveletHighLoss, loss_weight: 0.005}
