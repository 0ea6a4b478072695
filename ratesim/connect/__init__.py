"""Rules that wire one group of units to another. Give one as ``Synapses(..., w=rule)``.

A `weight` is a number, a quantity, or a frozen SciPy distribution such as
``scipy.stats.lognorm(1, scale=0.1)``, whose draws are in the unit declared for `w`. Draws depend
on the network's seed and the name of the synapses only. Time and memory grow with the number of
synapses, not with the number of pairs.
"""

from ratesim.connect.basic import all_to_all, fixed_in_degree, one_to_one, random
from ratesim.connect.distance import by_distance
from ratesim.connect.factors import low_rank
from ratesim.connect.functions import from_function
from ratesim.connect.kernels import avg_pool2d, conv1d, conv2d, max_pool2d

__all__ = [
    "all_to_all",
    "avg_pool2d",
    "by_distance",
    "conv1d",
    "conv2d",
    "fixed_in_degree",
    "from_function",
    "low_rank",
    "max_pool2d",
    "one_to_one",
    "random",
]
