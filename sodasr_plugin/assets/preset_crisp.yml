# For a network that draws texture, and for giving some to one that doesn't.
train:
  warmup_iter: 5
  optim_g: {type: SOAP, betas: [0.8, 0.99]}
  ema_decay: 0.8
  teacher: {weights: source, turn: false, correct: true, scenes: auto}
  texture_opt: {type: TextureLoss, loss_weight: 8, most: 1.08}
  low_freq_opt: {type: WaveletLowLoss, loss_weight: 3}
  reconciled_opt: {type: L1Loss, loss_weight: 10}
  cross_scale_opt: {type: L1Loss, loss_weight: 1.5}
  pair_perceptual_opt: {type: LPIPSLoss, loss_weight: 0.25}
