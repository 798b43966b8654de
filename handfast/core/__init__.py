"""The pure core: facts, and the folds that derive a step, a run, a join and the catalog from them. It does no I/O."""
