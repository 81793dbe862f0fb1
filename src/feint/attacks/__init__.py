"""The attacks. Build one with its settings, then call it with a model, images and labels."""

from feint.attacks.advdrop import AdvDrop
from feint.attacks.ata import ATA
from feint.attacks.autoattack import AutoAttack
from feint.attacks.black_box.hop_skip_jump import HopSkipJump
from feint.attacks.black_box.rays import RayS
from feint.attacks.black_box.spsa import SPSA
from feint.attacks.black_box.square import Square
from feint.attacks.black_box.zoo import ZOO
from feint.attacks.colour.ace import ACE
from feint.attacks.colour.cadv import CAdv
from feint.attacks.colour.colorfool import ColorFool
from feint.attacks.colour.hsv_shift import HSVShift
from feint.attacks.fsa import FSA
from feint.attacks.function_attack import FunctionAttack
from feint.attacks.generative.acgan import ACGAN
from feint.attacks.generative.advgan import AdvGAN
from feint.attacks.generative.egm import EGM
from feint.attacks.geometry_aware import GeometryAware
from feint.attacks.gradient.apgd import APGD
from feint.attacks.gradient.biggio import Biggio
from feint.attacks.gradient.fixed_step import BIM, FGSM, MIFGSM, PGD
from feint.attacks.gradient.multi_target_pgd import MultiTargetPGD
from feint.attacks.minimal.carlini_wagner import CarliniWagner
from feint.attacks.minimal.ddn import DDN
from feint.attacks.minimal.fab import FAB
from feint.attacks.minimal.fmn import FMN
from feint.attacks.minimal.jsma import JSMA
from feint.attacks.minimal.lbfgs import LBFGS
from feint.attacks.minimal.sigma_zero import SigmaZero
from feint.attacks.spatial import Spatial
from feint.attacks.tadv import TAdv
from feint.attacks.transfer.auto_transfer import AutoTransfer
from feint.attacks.transfer.bfa import BFA
from feint.attacks.transfer.bpa import BPA
from feint.attacks.transfer.bsr import BSR
from feint.attacks.transfer.cfm import CFM
from feint.attacks.transfer.dem import DEM
from feint.attacks.transfer.fgsm_variants import DIFGSM, DTMIFGSM, TIFGSM
from feint.attacks.transfer.mef import MEF
from feint.attacks.universal import AdversarialPatch, UniversalPerturbation
from feint.core.attack import Attack

__all__ = [
    "ACE",
    "ACGAN",
    "APGD",
    "ATA",
    "BFA",
    "BIM",
    "BPA",
    "BSR",
    "CFM",
    "DDN",
    "DEM",
    "DIFGSM",
    "DTMIFGSM",
    "EGM",
    "FAB",
    "FGSM",
    "FMN",
    "FSA",
    "JSMA",
    "LBFGS",
    "MEF",
    "MIFGSM",
    "PGD",
    "REGISTRY",
    "SPSA",
    "TIFGSM",
    "ZOO",
    "AdvDrop",
    "AdvGAN",
    "AdversarialPatch",
    "Attack",
    "AutoAttack",
    "AutoTransfer",
    "Biggio",
    "CAdv",
    "CarliniWagner",
    "ColorFool",
    "FunctionAttack",
    "GeometryAware",
    "HSVShift",
    "HopSkipJump",
    "MultiTargetPGD",
    "RayS",
    "SigmaZero",
    "Spatial",
    "Square",
    "TAdv",
    "UniversalPerturbation",
]

REGISTRY: dict[str, type[Attack]] = {
    name.lower(): globals()[name]
    for name in sorted(set(__all__) - {"Attack", "FunctionAttack", "REGISTRY"})
}
"""Every attack by its command-line name. The contract suite runs over all of them."""
