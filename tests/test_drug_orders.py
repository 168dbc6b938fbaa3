"""Drug orders: systemic routes, drug code resolution, and matching of stop rows to orders."""

import pytest

from exports import ingest_exports

ORDERS = {"holds": "drug_orders", "stay": "visit", "offsets": "hours", "drug": "drug", "start": "hour"}
ROUTES = [
    ("norepinephrine", "", "catecholamine_vasopressors"),
    ("Epinephrine auto-injector", "IM", "catecholamine_vasopressors"),
    ("phenylephrine", "IV", "other_vasopressors"),
    ("heparin 5000 units OD", "SC", "heparins"),
    ("vancomycin Injection / vancomycin Oral Solution", "", "glycopeptides"),
    ("diazepam rectal gel", "", "benzodiazepines"),
    ("fentanyl patch", "Topical", "strong_opioids"),
    ("midazolam", "Intranasal", "benzodiazepines"),
    ("albuterol inhalation spray", "NEB", "short_acting_bronchodilators"),
    ("nitric oxide", "inhaled", "pulmonary_vasodilators"),
    ("lidocaine 1% with epinephrine", "", "local_anaesthetics"),
    ("morphine", "per os", "strong_opioids"),
    ("heparin", "sub-cutaneous", "heparins"),
    ("heparin top-up", "IV", "heparins"),
    ("vancomycin IVPB", "Saline lock", "glycopeptides"),
    ("morphine", "nasal gastric tube", "strong_opioids"),
    ("adrenaline eyedrops", "", None),
    ("phenylephrine-tropicamide", "", None),
    ("chlorpheniramine/phenylephrine syrup", "", None),
    *(("phenylephrine", route, None) for route in ("OPHT", "O.U.", "OU - both", "IN")),
    *(("epinephrine", route, None) for route in ("Respiratory", "IPPB", "Local")),
    ("phenylephrine 2.5% eye drops", "", None),
    ("phenylephrine 2.5% drops", "", None),
    ("phenylephrine", "OU", None),
    ("phenylephrine", "Both Eyes", None),
    ("phenylephrine", "PO", None),
    ("phenylephrine nasal spray", "", None),
    ("phenylephrine hemorrhoidal ointment", "", None),
    ("racemic epinephrine", "", None),
    ("epinephrine", "Nebulization", None),
    ("epinephrine-bupivacaine injection", "", None),
    ("heparin flush 10 units/mL", "IV", None),
    ("tobramycin", "IH", None),
    ("hydrocortisone cream", "", None),
    ("vancomycin", "PO/NG", None),
    ("angiotensin receptor blocker", "", None),
]


def list_spans(result, *fields):
    spans = result.tables["records"]["spans"][0].as_py()
    return sorted(tuple(span[field] for field in fields) for span in spans)


def test_route_and_form_decide_whether_an_order_is_systemic(tmp_path):
    lines = [f"1,{hour},{drug},{route}" for hour, (drug, route, _) in enumerate(ROUTES)]
    result = ingest_exports(tmp_path, {"orders": ORDERS}, orders="\n".join(["visit,hour,drug,Route", *lines]))
    classes = dict(list_spans(result, "start", "drug_class"))
    assert [(drug, route, classes.get(hour * 3600)) for hour, (drug, route, _) in enumerate(ROUTES)] == ROUTES
    assert result.counts["reasons"] == {"not_systemic": 25}


def test_a_drug_code_resolves_to_a_name_unless_ambiguous(tmp_path):
    rows = ["VANCOMYCIN 1 G,7", ",7", "Vancocin,7", "Morphine,8", "Dopamine,8", ",8", ",9"]
    orders = "\n".join(["visit,hour,drug,code", *(f"1,{hour},{row}" for hour, row in enumerate(rows))])
    result = ingest_exports(tmp_path, {"orders": ORDERS | {"drug_code": "code"}}, orders=orders)
    assert [name for _, name in list_spans(result, "start", "name")] == [*["vancomycin"] * 3, "morphine", "dopamine"]


@pytest.mark.parametrize(
    ("rows", "expected_hours"),
    [
        pytest.param(["1,go,a", "3,go,b", "4,stop,a", "11,stop,b"], [(1, 4), (3, 11)], id="by id"),
        pytest.param(["1,go,a", "3,go,b", "4,stop,b"], [(1, None), (3, 4)], id="one still runs"),
        pytest.param(["1,go,a", "3,go,b", "4,stop,"], [(1, 4), (3, 4)], id="a stop without an id"),
        pytest.param(["1,go,a", "3,go,b", "4,stop,c"], [(1, 4), (3, 4)], id="a stop with an unmatched id"),
        pytest.param(["1,go,", "3,go,b", "4,stop,b"], [(1, 4), (3, 4)], id="an order without an id"),
        pytest.param(["1,go,a", "4,stop,a", "4,go,a", "6,stop,a"], [(1, 4), (4, 6)], id="restarted"),
        pytest.param(["1,go,a", "1,stop,a"], [(1, 1)], id="no duration"),
    ],
)
def test_a_stop_row_ends_the_order_with_the_same_id(tmp_path, rows, expected_hours):
    table = ORDERS | {"ongoing": {"drug": "."}, "is_stop": {"action": "stop"}, "order_id": "id"}
    orders = "\n".join(["visit,drug,hour,action,id", *(f"1,dopamine,{row}" for row in rows)])
    spans = list_spans(ingest_exports(tmp_path, {"orders": table}, orders=orders), "start", "stop")
    assert [(start / 3600, stop and stop / 3600) for start, stop in spans] == expected_hours
