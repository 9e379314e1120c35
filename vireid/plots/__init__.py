"""Pictures of results. Each function returns a matplotlib figure; ``savefig`` writes it.

They need the ``plot`` extra. None uses pyplot, so they work without a display and keep no state.
Given ``ax``, a function draws there and returns the figure that holds it.
"""

from vireid.plots._charts import plot_cmc, plot_distances, plot_tsne
from vireid.plots._pictures import plot_activations, plot_ranking

__all__ = ["plot_activations", "plot_cmc", "plot_distances", "plot_ranking", "plot_tsne"]
