"""What a table says about how its scores were made."""

from collections.abc import Collection, Mapping

from vireid.evaluation._report import reranker_phrases, setting_phrases, trained_warning
from vireid.evaluation._summary import Summary

Place = tuple[str, str]  # A method and a setting.
PARTIAL_MARK, TRAINED_MARK = "†", "‡"


def warnings(summary: Summary) -> dict[str, str]:
    """Why these figures cannot be compared with published ones, by the mark that they get."""
    found = {
        PARTIAL_MARK: summary.partial and f"PARTIAL: {summary.partial}",
        TRAINED_MARK: trained_warning(summary.settings),
    }
    return {mark: warning for mark, warning in found.items() if warning}


def protocol_phrases(summary: Summary) -> list[str]:
    """The settings that all runs share. A flip that nobody recorded is not left to be guessed."""
    flip = summary.settings.get("flip")
    return setting_phrases({**summary.settings, "flip": "unrecorded" if flip is None else flip})


def notes(summaries: Mapping[Place, Summary]) -> list[str]:
    """Sentences that give each fact once, with the methods or settings that it holds for."""
    warned, protocols, rerankers = {}, {}, {}
    for place, summary in summaries.items():
        warned[place] = [f"{mark} {text}" for mark, text in warnings(summary).items()]
        protocols[place] = [f"runs={summary.runs}", *protocol_phrases(summary)]
        rerankers[place] = [
            f"Re-ranker {name}: {how}" for name, how in reranker_phrases(summary.settings).items()
        ]
    by_scope: dict[str, list[str]] = {"": []}
    for phrase, scope in _scopes(protocols).items():
        by_scope.setdefault(scope, []).append(phrase)
    shared = [
        f"{f'For {scope}' if scope else 'Throughout'}: {', '.join(phrases)}."
        for scope, phrases in by_scope.items()
        if phrases
    ]
    return [*_sentences(warned), *shared, *(_sentences(rerankers) or ["No re-ranking."])]


def _sentences(facts: Mapping[Place, list[str]]) -> list[str]:
    return [f"{fact} ({scope})." if scope else f"{fact}." for fact, scope in _scopes(facts).items()]


def _scopes(facts: Mapping[Place, list[str]]) -> dict[str, str]:
    """Each fact, and where it holds."""
    holders: dict[str, list[Place]] = {}
    for place, own in facts.items():
        for fact in own:
            holders.setdefault(fact, []).append(place)
    return {fact: _scope(places, facts) for fact, places in holders.items()}


def _scope(places: list[Place], every: Collection[Place]) -> str:
    """The shortest name for ``places``: nothing, whole settings, whole methods, or each pair."""
    if len(places) == len(every):
        return ""
    for part in (1, 0):
        names = dict.fromkeys(place[part] for place in places)
        if sum(place[part] in names for place in every) == len(places):
            return "; ".join(names)
    return "; ".join(f"{method} on {setting}" for method, setting in places)
