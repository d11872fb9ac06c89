# A study for two CPU cores and about 2,000 clips. The ResNets train only res5, on cached features.
root: datasets
output_dir: checkpoints/video_reduced
sets:
  UCF101: {folder: ucf101, class_splits: ucf101_reduced}
  SSv2: {folder: ssv2-frames, class_splits: ssv2_full}
  ARID: {folder: arid}

bases: [UCF101, SSv2, UCF101+SSv2, untrained, random_weights]
novels: [UCF101, SSv2, ARID]
methods: [protonet, strm, molo, transfer, cdfsl_v, trajectory, dinov2_prototypes, strm_dinov2, molo_dinov2]
episodes: 1000

settings:
  all: {size: 112, freeze_at: 4, shots: 2, queries: 2, validation_episodes: 500, checkpoint_every: 20}
  protonet: {episodes: 20, checkpoint_every: 10}
  strm: {episodes: 40, episodes_per_step: 1, learning_rate: 1.0e-4}
  molo: {episodes: 40, episodes_per_step: 1, period: 15, learning_rate: 1.0e-4}
  transfer: {epochs: 1, batch_size: 16, learning_rate: 1.0e-5}
  cdfsl_v:
    {frames: 8, size: 64, channels: 128, layers: 4, decoder_layers: 1, checkpoint_every: 80,
     masked_epochs: 4, use_adamw: true, masked_learning_rate: 1.0e-3, learning_rate: 3.0e-4}
  trajectory: {checkpoint_every: 50}
  strm_dinov2: {episodes: 160, episodes_per_step: 1, learning_rate: 1.0e-4, checkpoint_every: 40}
  molo_dinov2: {episodes: 80, episodes_per_step: 1, period: 30, learning_rate: 1.0e-4}
tuned:
  UCF101: {cdfsl_v: {epochs: 6}}
  SSv2: {cdfsl_v: {epochs: 30}}  # of 60 clips
  UCF101+SSv2: {cdfsl_v: {epochs: 6}}
distance: {size: 112}
