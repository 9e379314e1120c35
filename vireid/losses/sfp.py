"""The terms that distil the shape stream into the SFP student."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vireid._utils import check_shape
from vireid._utils.precision import autocast_off
from vireid.losses.pairs import class_numbers, full_precision


def sfp_feature_loss(student: Tensor, teacher: Tensor) -> Tensor:
    r"""Pull each student feature towards the shape stream's (ScRL, Eq. 9).

    .. math:: L = \operatorname{mean}_i\, \lVert \tilde f_{s,i} - \hat f_{s,i} \rVert_2

    The norm is not squared, and no gradient reaches the teacher.

    Args:
        student: ``(B, D)`` pooled features, before the BNNeck.
        teacher: ``(B, D)`` pooled features of the shape stream, likewise.

    Example:
        >>> import torch
        >>> sfp_feature_loss(torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2))
        tensor(5.)
    """
    student, teacher = full_precision("student", student), full_precision("teacher", teacher)
    check_shape("teacher", teacher, tuple(student.shape))
    return torch.linalg.vector_norm(student - teacher.detach(), dim=1).mean()


def sfp_prototype_loss(student: Tensor, prototypes: Tensor, labels: Tensor) -> Tensor:
    r"""Classify the student's features with the shape stream's classifier (ScRL, Eq. 10).

    .. math:: L = -\operatorname{mean}_i\,
              \log \operatorname{softmax}(\Theta \tilde f_{s,i})_{y_i}

    No gradient reaches the prototypes :math:`\Theta`.

    Args:
        student: ``(B, D)`` features, after the student's own BNNeck.
        prototypes: ``(classes, D)``, the shape classifier's weight.
        labels: ``(B,)`` class numbers.

    Example:
        >>> import torch
        >>> sfp_prototype_loss(torch.zeros(1, 8), torch.randn(2, 8), torch.tensor([0]))
        tensor(0.6931)
    """
    student = full_precision("student", student)
    prototypes = full_precision("prototypes", prototypes).detach().to(student.dtype)
    labels = class_numbers(labels, student.shape[0])
    check_shape("prototypes", prototypes, (prototypes.shape[0], student.shape[1]))
    with autocast_off(student):
        return F.cross_entropy(student @ prototypes.T, labels)


def sfp_gated_loss(student: Tensor, teacher: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    r"""Our own pull in place of Eq. 9: free of scale, and only as strong as the teacher is right.

    .. math:: L = \operatorname{mean}_i\, \operatorname{softmax}(\ell_i)_{y_i}\,
              \big(1 - \cos(\tilde f_{s,i}, \hat f_{s,i})\big)

    Args:
        student: ``(B, D)`` features, after the BNNeck.
        teacher: Those of the shape stream. No gradient reaches them.
        logits: The teacher's ``(B, classes)`` logits :math:`\ell`, likewise.
        labels: ``(B,)`` class numbers.

    Example:
        >>> import torch
        >>> sfp_gated_loss(torch.eye(2), -torch.eye(2), torch.zeros(2, 4), torch.tensor([0, 1]))
        tensor(0.5000)
    """
    student, teacher = full_precision("student", student), full_precision("teacher", teacher)
    check_shape("teacher", teacher, tuple(student.shape))
    logits, labels = full_precision("logits", logits), class_numbers(labels, student.shape[0])
    right = F.cross_entropy(logits.detach(), labels, reduction="none").neg().exp()
    return (right * (1 - F.cosine_similarity(student, teacher.detach()))).mean()
