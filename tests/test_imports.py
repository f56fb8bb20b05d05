"""Modules import each other without a cycle. import-linter checks only the layers of packages."""

from graphlib import TopologicalSorter

import grimp

LAZY_IMPORTS = {("unbraid._model", "unbraid._report"), ("unbraid._model", "unbraid._store")}


def test_the_import_graph_is_acyclic():
    graph = grimp.build_graph("unbraid", exclude_type_checking_imports=True, cache_dir=None)
    for importer, imported in LAZY_IMPORTS:
        graph.remove_import(importer=importer, imported=imported)
    dependencies = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(dependencies).static_order())  # Raises CycleError, which lists the cycle.
    assert order.index("unbraid._events") < order.index("unbraid._store")
