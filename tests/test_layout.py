from graphlib import TopologicalSorter

import grimp


def test_no_import_hides_a_cycle():
    """Imports inside functions count too."""
    graph = grimp.build_graph("tilerank", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # It raises if there is one.
    assert order.index("tilerank.pipelines.engine.planner") < order.index(
        "tilerank.pipelines.matrix"
    )
