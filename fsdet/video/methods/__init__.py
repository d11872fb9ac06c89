"""The few-shot action recognition methods, one module each. `method` defines the shape symbols."""

from fsdet.video.methods.cdfsl_v import CDFSLV
from fsdet.video.methods.dinov2_prototypes import DINOv2Prototypes
from fsdet.video.methods.method import Method
from fsdet.video.methods.molo import MoLo, MoLoDINOv2
from fsdet.video.methods.protonet import ProtoNet
from fsdet.video.methods.strm import STRM, STRMDINOv2
from fsdet.video.methods.trajectory import Trajectory
from fsdet.video.methods.transfer import Transfer

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        *(ProtoNet, STRM, MoLo, Transfer, CDFSLV),
        *(Trajectory, DINOv2Prototypes, STRMDINOv2, MoLoDINOv2),
    )
}
