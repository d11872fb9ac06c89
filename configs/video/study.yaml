# The 25 base-novel pairs of Markham et al. (arXiv 2406.01073) with their tuned hyperparameters,
# and the untrained baseline.
root: datasets
output_dir: checkpoints/video
sets:
  HMDB51: {folder: hmdb51}
  UCF101: {folder: ucf101}
  SSv2: {folder: ssv2}
  Diving48: {folder: diving48}
  RoCoG-v2: {folder: rocog_v2}

bases: [HMDB51, UCF101, Diving48, Diving48+HMDB51, Diving48+UCF101, untrained]
novels: [HMDB51, UCF101, SSv2, Diving48, RoCoG-v2]
methods: [protonet, strm, molo, transfer, cdfsl_v, trajectory, dinov2_prototypes]
candidates: [HMDB51, UCF101, SSv2, Diving48]
sources_apart: false  # as in the published episodes

tuned:
  HMDB51:
    protonet: {learning_rate: 1.0e-5}
    strm: {learning_rate: 1.0e-5, episodes: 44000}
    molo: {classification_weight: 0.6, period: 300, episodes: 1680}
  UCF101:
    protonet: {learning_rate: 1.0e-5}
    strm: {learning_rate: 1.0e-5, episodes: 99000}
    molo: {classification_weight: 0.3, period: 300, episodes: 1260}
  Diving48:
    protonet: {learning_rate: 1.0e-5}
    strm: {learning_rate: 1.0e-4, episodes: 84000}
    molo: {classification_weight: 0.6, period: 1200, episodes: 10560}
  Diving48+HMDB51:
    protonet: {learning_rate: 1.0e-4}
    strm: {learning_rate: 1.0e-4, episodes: 47000}
    molo: {classification_weight: 0.6, period: 1200, episodes: 6720}
  Diving48+UCF101:
    protonet: {learning_rate: 1.0e-4}
    strm: {learning_rate: 1.0e-4, episodes: 94000}
    molo: {classification_weight: 0.6, period: 1200, episodes: 6000}
