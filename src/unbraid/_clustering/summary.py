"""The summary of `Clusters`, alone or with the labels that they give to new sequences."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from unbraid._clustering import CONFIG
from unbraid._clustering.model import ClusterFinding, Clusters
from unbraid._events import Events
from unbraid._inference.ngrams import find_enriched_ngrams, print_enriched_ngrams
from unbraid._summary import Summary, SummaryWriter, can_join_inline
from unbraid._text import format_count, format_percent
from unbraid.errors import InputError

MAX_LISTED_CLUSTERS = 10


@dataclass(frozen=True, eq=False)
class ClustersSummary(Summary):
    clusters: list[dict[str, Any]]
    """The JSON object of each cluster."""
    finding: ClusterFinding | None
    is_count_chosen: bool
    mean_posterior: float | None
    is_training_data: bool = True

    @classmethod
    def from_model(cls, model: Clusters) -> Self:
        finding, clusters = model.finding, []
        for index, chain in enumerate(model.chains):
            weight = float(model.weights[index])
            size = weight * sum(finding.sequences) if finding else 0
            clusters.append(
                {
                    "cluster": index,
                    "share": weight,
                    "sequences": finding.sequences[index] if finding else None,
                    "mean_length": chain.n_events / size if size else None,
                    "order": chain.order,
                    "parameters": chain.n_parameters,
                    "typical_path": chain.typical_path(),
                    "traits": find_enriched_ngrams([chain], model.chains[:index] + model.chains[index + 1 :]),
                }
            )
        is_count_chosen = model.options.get("n_clusters") == "auto"
        return cls(clusters, finding, is_count_chosen, finding.mean_posterior if finding else None)

    @classmethod
    def from_events(cls, model: Clusters, events: Events) -> Self:
        """Summarize the labels that `model` gives to the sequences of `events`."""
        (labels, posterior), lengths = model.classify_sequences(events), np.diff(events.offsets)
        if not (is_labelled := labels >= 0).any():
            raise InputError(
                "the model knows none of the symbols of this file. Pass data with the symbols of its training data."
            )
        summary = cls.from_model(model)
        for cluster in summary.clusters:
            selected = lengths[labels == cluster["cluster"]]
            cluster.update(sequences=len(selected), share=len(selected) / int(is_labelled.sum()))
            cluster.update(mean_length=float(selected.mean()) if len(selected) else None)
        return replace(summary, mean_posterior=float(posterior[is_labelled].max(axis=1).mean()), is_training_data=False)

    @property
    def headline(self) -> str:
        count = format_count(len(self.clusters), "cluster")
        if not self.is_training_data:
            return f"Labelled by a saved model of {count}."
        if self.finding is None:
            return f"A model of {count} of sequences."
        sequences = format_count(sum(self.finding.sequences), "sequence")
        if len(self.clusters) == 1 and self.is_count_chosen:
            return f"One cluster: no grouping of the {sequences} beats one chain. Request more to get them anyway."
        result = f"{'Found' if self.is_count_chosen else 'Fitted'} {count} in {sequences}."
        if self.finding.bits_saved > 0:
            return f"{result} They save {self.finding.bits_saved:,.2f} bits per sequence against one chain."
        return result + " They explain the data no better than one chain does." * (len(self.clusters) > 1)

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.is_training_data and self.finding is not None and not self.finding.converged:
            warnings.append("EM did not converge. Try fewer clusters, or another seed.")
        if self.is_training_data and self.is_count_chosen and len(self.clusters) == CONFIG.max_auto_clusters:
            warnings.append("The search stopped at its limit, so there may be more clusters. Set their number.")
        return warnings

    def to_dict(self) -> dict[str, Any]:
        result = {"n_clusters": len(self.clusters), "clusters": self.clusters, "mean_posterior": self.mean_posterior}
        if self.finding is None:
            return result
        return result | {"bits_saved": self.finding.bits_saved, "converged": self.finding.converged}

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(self.headline, "bold")
        if self.mean_posterior is not None and self.finding is not None and self.finding.bits_saved > 0:
            writer.print_paragraph(
                f"If the model is right, so are about {format_percent(self.mean_posterior)} of the labels."
            )
        for warning in self.warnings:
            writer.print_paragraph(warning, "yellow")
        shown, omitted = writer.truncate_list(self.clusters, MAX_LISTED_CLUSTERS)
        for cluster in shown:
            title = f"Cluster {cluster['cluster']}: {format_percent(cluster['share'])} of sequences"
            if cluster["mean_length"]:
                title += f" ({cluster['sequences']:,}), of {cluster['mean_length']:,.0f} events on average"
            writer.print_blank_line()
            writer.print_paragraph(title, "bold")
            if can_join_inline(cluster["typical_path"]):
                writer.print_paragraph(" -> ".join(map(str, cluster["typical_path"])), indent="  typical path: ")
            print_enriched_ngrams(cluster["traits"], writer)
        writer.print_omitted_count(omitted, "")
