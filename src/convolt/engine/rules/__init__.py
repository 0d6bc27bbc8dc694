"""The rewrite rules. Those of equal priority are tried at each equation in the order listed."""

from convolt.engine.rules.batch_norm import BATCH_STATISTICS_RULE
from convolt.engine.rules.convolution import CONVOLUTION_RULE
from convolt.engine.rules.dropout import DROPOUT_MASK_RULE
from convolt.engine.rules.epilogue import CHANNEL_SCALE_RULE
from convolt.engine.rules.matmul import MATMUL_RULE
from convolt.engine.rules.optimizer_update import OPTIMIZER_UPDATE_RULE
from convolt.engine.rules.pooling import MAX_POOL_RULE, SUM_POOL_RULE
from convolt.engine.rules.rnn import RNN_RULE

FORWARD_RULES = (
    BATCH_STATISTICS_RULE,
    DROPOUT_MASK_RULE,
    CONVOLUTION_RULE,
    SUM_POOL_RULE,
    MAX_POOL_RULE,
    CHANNEL_SCALE_RULE,
    MATMUL_RULE,
    RNN_RULE,
)

UPDATE_RULES = (OPTIMIZER_UPDATE_RULE,)
"""For code that consumes the gradients. Differentiating these would be no faster than in XLA."""
