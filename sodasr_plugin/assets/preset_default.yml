train:
  warmup_iter: 10
  optim_g: {type: SOAP}
  ema_decay: 0.95
  teacher: {weights: auto, views: 1, correct: true}
  pixel_opt: {type: RectifiedL1Loss, loss_weight: auto}
  cross_scale_opt: {type: L1Loss, loss_weight: auto}
