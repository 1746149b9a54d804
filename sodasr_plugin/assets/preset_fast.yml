# A compact student learns a large teacher's corrected labels, which are made once.
train:
  warmup_iter: 5
  optim_g: {type: SOAP, betas: [0.8, 0.99]}
  ema_decay: 0.9
  teacher: {turn: false, correct: true, scenes: auto, bank: 32}
  texture_opt: {type: TextureLoss, loss_weight: 5, most: 1.08}
  low_freq_opt: {type: WaveletLowLoss, loss_weight: 3}
  reconciled_opt: {type: L1Loss, loss_weight: 3}
  cross_scale_opt: {type: L1Loss, loss_weight: 1}
  pair_perceptual_opt: {type: LPIPSLoss, loss_weight: 1}
