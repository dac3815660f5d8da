"""The elementwise part of the forward pass: from a tile of products to the weights on its values."""

from __future__ import annotations

from fusion.ir.scalar import TRUE, Scalar
from fusion.lowering.programs.attention.online_softmax import OnlineSoftmax
from fusion.lowering.programs.attention.scores import At, ScoreTile
from fusion.lowering.programs.attention.visits import Visit
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Fragment, RowFragment, TiledMma
from fusion.scheduler.attention.formulas import PRODUCT, AttentionFormulas
from fusion.scheduler.attention.softmax import FLOAT_ZERO, deferred_scale, masked_score, where


class ScoreWeightTile:
    """Applies the score function, the mask, the online softmax and dropout."""

    def __init__(self, cta: Cta, mma: TiledMma, formulas: AttentionFormulas, scores: ScoreTile) -> None:
        self._cta, self._formulas, self._scores = cta, formulas, scores
        self.softmax = OnlineSoftmax(cta, mma, deferred_scale(formulas), isolates_rows=formulas.batch_invariant)

    def compute(self, visit: Visit, stage: Scalar, products: Fragment) -> RowFragment:
        """Turns the products into weights in place, and returns the factor on the earlier tiles' total."""
        cta, f = self._cta, self._formulas

        def modify(at: At, is_partial: bool) -> None:
            if (score := masked_score(f, is_partial=is_partial)) is not PRODUCT:
                cta.map(products, at(score), vectorize=True)

        self._scores.evaluate(visit, stage, {PRODUCT: products.__getitem__}, modify)
        rescale = self.softmax.update(products)
        if f.keep is not TRUE:
            is_kept = self._scores.at(visit, stage, {})(f.keep)
            cta.map(products, lambda e: where(is_kept(e), products[e], FLOAT_ZERO), vectorize=True)
        return rescale
