"""Read a user's graph and its pairs of counterparts, and reject the usual mistakes in them."""

from collections import Counter
from itertools import chain
from pathlib import Path

from support.cli import UserError, print_once
from support.table_reader import read_table

type NameRows = list[list[str]]


def read_rows(filename: str, columns: str) -> dict[str, list[str]]:
    """Return each row's cells in the order of columns, under its file and line."""
    records = read_table(Path(filename).expanduser(), columns, "source target")
    return {key: [record[name] for name in columns.split()] for key, record in records.items()}


def find_components(edges: NameRows) -> dict[str, set[str]]:
    """Return each entity's connected component, ignoring the direction of the edges."""
    components = {name: {name} for edge in edges for name in edge[::2]}
    for source, _, target in edges:
        if components[source] is not components[target]:
            smaller, larger = sorted([components[source], components[target]], key=len)
            larger |= smaller
            components |= dict.fromkeys(smaller, larger)
    return components


def check_pairs(pairs: dict[str, list[str]], components: dict[str, set[str]]) -> None:
    entity_to_pair: dict[str, list[str]] = {}
    component_to_column: dict[int, int] = {}
    for location, pair in pairs.items():
        for name in set(pair) - components.keys():
            raise UserError(f"{location}: {name!r} is not an entity of the graph")
        is_separate = components[pair[0]] is not components[pair[1]]
        for column, name in enumerate(pair):
            if entity_to_pair.setdefault(name, pair) != pair or pair[0] == pair[1]:
                raise UserError(
                    f"{location}: {name!r} is paired twice. If the two categories use the same "
                    f"names, prefix them in both files, as in a_{name} and b_{name}"
                )
            first_column = component_to_column.setdefault(id(components[name]), column)
            if is_separate and first_column != column:
                raise UserError(f"{location}: an earlier row has the categories in the other order")


def find_categories(edges: NameRows, pairs: NameRows) -> list[set[str]]:
    """Return the entities of each category: one column of pairs, and all that is connected to only
    that column. Without pairs, the graph must have two components."""
    components = find_components(edges)
    distinct = list({id(component): component for component in components.values()}.values())
    if not pairs:
        if len(distinct) != 2:
            raise UserError(f"without --pairs, the graph needs 2 components, not {len(distinct)}")
        return distinct
    first, second = map(set, zip(*pairs, strict=True))
    return [
        own.union(*(names for names in distinct if names & own and not names & other))
        for own, other in [(first, second), (second, first)]
    ]


def read_graph(graph_file: str, pairs_file: str) -> tuple[NameRows, NameRows]:
    """Return the validated, distinct and sorted edges and pairs."""
    edges = read_rows(graph_file, "source relation target")
    pairs = read_rows(pairs_file, "source target") if pairs_file else {}
    later_rows = [*edges.values()][1:] + [*pairs.values()][1:]
    entities = {row[column].casefold() for row in later_rows for column in (0, -1)}
    for rows in (edges, pairs):
        for location, row in list(rows.items())[:1]:
            if entities.isdisjoint([row[0].casefold(), row[-1].casefold()]):
                print_once(f"{location}: skipped {rows.pop(location)} as a header")
    counts = Counter(chain(*edges.values(), *pairs.values()))
    spellings = {name.casefold(): name for name, count in counts.items() if count > 1}
    for location, row in (edges | pairs).items():
        for name in row:
            if counts[name] == 1 and name.casefold() in spellings:
                raise UserError(
                    f"{location}: {name!r} is {spellings[name.casefold()]!r} elsewhere; rename one"
                )

    facts = list(map(list, dict.fromkeys(map(tuple, edges.values()))))
    unique_pairs = sorted(map(list, set(map(tuple, pairs.values()))))
    sources, relations, targets = ({row[column] for row in facts} for column in range(3))
    if len(sources & relations) > len(sources & targets):
        raise UserError(f"{graph_file}: column 2 holds entities; add a header: source,target,...")
    check_pairs(pairs, find_components(facts))
    categories = find_categories(facts, unique_pairs)
    for name in sorted((sources | targets).difference(*categories))[:1]:
        print_once(
            f"{name!r} and others are connected to both categories or to neither: unmatched."
        )
    if not set.intersection(
        *({row[1] for row in facts if row[0] in names} for names in categories)
    ):
        print_once(
            "The categories share no relation, so expect poor matches; name relations alike."
        )
    print_once(
        f"{graph_file}: {len(facts)} facts, {len(sources | targets)} entities, {len(relations)} "
        f"relations and {len(unique_pairs)} pairs. The first fact is {facts[0]}"
    )
    return sorted(facts), unique_pairs
