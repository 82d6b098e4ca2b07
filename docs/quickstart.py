"""Fit one model of each kind, and print their summaries."""

import transmod as tm

wheeze = tm.datasets.load_wheeze()
chain = tm.MarkovLogit.from_formula("wheeze ~ lag(wheeze) + smoke", wheeze, groups="id", time="age").fit()
print(chain.summary(), end="\n\n")

tracks = tm.datasets.load_pooling("partial")
hmm = tm.HMMPooled.from_formula("x ~ 1", tracks, groups="id", time="t", k_states=2, transition="~ z").fit()
print(hmm.summary())
