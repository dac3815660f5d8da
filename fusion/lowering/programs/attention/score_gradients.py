"""The elementwise part of the backward pass: from two tiles of products to the weights and their gradient."""

from __future__ import annotations

import functools

from fusion.ir.arithmetic import apply, cast
from fusion.ir.index import less
from fusion.ir.scalar import TRUE, Scalar
from fusion.lowering.programs.attention.scores import At, ScoreTile
from fusion.lowering.programs.attention.visits import Visit
from fusion.lowering.simt.kernel import Assign
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Fragment, TiledMma
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.formulas import D_SCORE, D_WEIGHT, PRODUCT, AttentionFormulas
from fusion.scheduler.attention.softmax import score_gradients, softmax_gradient
from fusion.scheduler.schedule.buffers import load


class ScoreGradientTile:
    """With `captures`, it also adds to the gradients of the tensors that the score function reads.

    One whose position is the same for all queries, such as a head's slope, is summed in registers until `finish`.
    """

    def __init__(
        self, cta: Cta, mma: TiledMma, formulas: AttentionFormulas, scores: ScoreTile, *, captures: bool
    ) -> None:
        assert formulas.gradients is not None
        self._cta, self._mma, self._formulas, self._scores = cta, mma, formulas, scores
        self._captured = formulas.gradients.captured if captures else ()
        self._is_plain = formulas.gradients.derivative is D_SCORE and formulas.keep is TRUE and not self._captured
        by_key = (x for x in self._captured if not x.offset.variables & formulas.query.index.variables)
        self._totals = {x: cta.row_fragment("captured_total", mma) for x in by_key}

    def compute(
        self, visit: Visit, stage: Scalar, products: Fragment, d_weights: Fragment
    ) -> tuple[Fragment, Fragment]:
        """Waits for the last two groups of MMAs, and gives the weights and the products' gradient.

        The visit must have been prefetched. If that gradient needs nothing but the weights, they are computed while
        the second group runs.
        """
        cta, f, scores = self._cta, self._formulas, self._scores
        given = {PRODUCT: products.__getitem__, D_WEIGHT: d_weights.__getitem__}

        def weigh(at: At, is_partial: bool) -> None:
            cta.map(products, at(score_gradients(f, is_partial=is_partial).weight), vectorize=True)

        def weigh_and_round(at: At, is_partial: bool) -> None:
            """Rounding each result at once frees the registers that dropout or a score function needs."""
            formulas = score_gradients(f, is_partial=is_partial)[:2]
            cta.map_all({x: at(cast(each, f.dtype)) for x, each in zip(results, formulas)}, vectorize=True)

        def weigh_and_capture(at: At, is_partial: bool) -> None:
            weight, d_product, terms = score_gradients(f, is_partial=is_partial)
            for e in cta.elements(products, vectorize=True):
                writes = {products[e]: at(weight)(e), d_weights[e]: at(d_product)(e)}
                for store, term in zip(self._captured, terms):
                    if total := self._totals.get(store):
                        writes[total[e]] = apply("add", total[e], at(term)(e))
                    else:
                        writes[at(load(store.buffer, store.offset))(e)] = at(term)(e)
                cta.emit(Assign(tuple(writes), tuple(writes.values())))

        results = products, d_weights
        cta.mma_wait(pending=int(self._is_plain))
        cta.fence_operand(products)
        if self._is_plain:
            scores.evaluate(visit, stage, given, weigh)
            cta.fence_operand(products)
            cta.mma_wait(pending=0)
            cta.fence_operand(d_weights)
            cta.map(d_weights, scores.at(visit, stage, given)(softmax_gradient(f, PRODUCT)), vectorize=True)
        elif self._captured:
            cta.fence_operand(d_weights)
            scores.evaluate(visit, stage, given, weigh_and_capture)
        else:
            cta.fence_operand(d_weights)
            rounded = functools.partial(cta.fragment, mma=self._mma, columns=products.columns, dtype=f.dtype)
            results = rounded("rounded_weights"), rounded("rounded_d_products")
            scores.evaluate(visit, stage, given, weigh_and_round)
        return results

    def finish(self, tile: WorkTile) -> None:
        for store, total in self._totals.items():
            self._cta.all_reduce_rows(total, "sum")
            with self._cta.when(less(self._cta.lane % total.layout.lanes_per_row, 1)):
                for e in self._cta.elements(total):
                    self._cta.assign(load(store.buffer, self._scores.at_row(tile, store.offset, e)), total[e])
