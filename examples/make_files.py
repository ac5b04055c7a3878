"""Write synthetic input files to the current directory, under the names that the documentation's examples use."""

import hashlib
import json
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit, logit, softmax

rng = np.random.default_rng(0)


def generate_people(rows: int, first_id: int) -> pl.DataFrame:
    sex, age, income = rng.choice(["F", "M"], rows), rng.integers(18, 80, rows), rng.lognormal(10, 0.5, rows).round()
    signal = 3 * (np.log(income) - 10) + (age - 50) / 30 + 0.7 * (sex == "M") - 0.5
    columns = {"id": first_id + np.arange(rows), "sex": sex, "race": rng.choice(["A", "B", "C"], rows), "age": age}
    columns |= {"income": income, "repaid": (rng.random(rows) < expit(signal)) * 1}
    return pl.DataFrame(
        columns | {f"score_{member}": expit(signal + rng.normal(0, 0.6, rows)).round(4) for member in range(1, 5)}
    )


test, scores = generate_people(3000, 0), pl.col("^score_.*$")
test.write_csv("test.csv")
generate_people(3000, 10_000).write_csv("validation.csv")
generate_people(20, 20_000).drop("repaid").write_csv("new.csv")
test.drop(scores).write_csv("people.csv")
test.unpivot(
    pl.selectors.starts_with("score_"), index=["id", "sex", "repaid"], variable_name="model", value_name="score"
).write_csv("long.csv")
test.select(
    "sex", "repaid", points=(300 + 550 * pl.col("score_1")).round(), approved=pl.col("score_1") > 0.5
).write_csv("decisions.csv")


def format_decision(is_positive: pl.Expr) -> pl.Expr:
    return pl.when(is_positive).then(pl.lit("approve")).otherwise(pl.lit("deny"))


probability = pl.col("score_1")
test.select(
    "sex",
    truth=format_decision(pl.col("repaid") == 1),
    label=format_decision(probability > 0.5),
    confidence=pl.max_horizontal(probability, 1 - probability),
    prob_deny=1 - probability,
    prob_approve=probability,
    probs=pl.format("[{}, {}]", (1 - probability).round(4), probability),
).write_csv("exported.csv")
test.select("id", repaid=(probability > 0.5) * 1).write_csv("predicted.csv")
np.savez("all.npz", scores=test["score_1"].to_numpy(), labels=test["repaid"].to_numpy(), sex=test["sex"].to_list())
for member in range(1, 5):
    test.select("id", logit=logit(test[f"score_{member}"].to_numpy())).write_csv(f"member_{member}.csv")
    np.save(f"outputs_{member}.npy", np.column_stack([rng.random(len(test)), test[f"score_{member}"]]))

species_names = ["cat", "dog", "bird"]
logits = rng.normal(0, 2, (len(test), 3))
species = np.array(species_names)[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]
pl.DataFrame(softmax(logits, axis=1), species_names).with_columns(test["sex"], species=species).write_csv("animals.csv")

Path("shards").mkdir(exist_ok=True)
for number, shard in enumerate(test.iter_slices(1000)):
    shard.write_parquet(f"shards/{number}.parquet")

# Loan applications, in which the two sexes apply for different products.
sex = rng.choice(["F", "M"], 20_000)
product = np.where(rng.random(len(sex)) < np.where(sex == "F", 0.6, 0.3), "card", "mortgage")
risk = rng.normal(np.where(product == "card", 0, -1.6), 1.2)
loans = {"sex": sex, "product": product, "amount": rng.lognormal(9, 0.5, len(sex)).round()}
pl.DataFrame(loans | {"defaulted": (rng.random(len(sex)) < expit(risk)) * 1, "risk": expit(risk).round(4)}).write_csv(
    "loans.csv"
)

# Applicants scored by a hiring tool. Race is missing for some, and one category is rare.
race = rng.choice(
    ["White", "Black", "Hispanic", "Asian", "Pacific Islander", ""], 5000, p=[0.4, 0.2, 0.2, 0.13, 0.01, 0.06]
)
points = rng.normal(60 - 3 * (race == "Hispanic"), 12).round()
pl.DataFrame(
    {"sex": rng.choice(["F", "M"], len(race)), "race": race, "points": points, "hired": (points > 70) * 1}
).write_csv("applicants.csv")

# Three networks' outputs for six findings on electrocardiograms. They miss more of women's findings.
findings, sex = ["1dAVb", "RBBB", "LBBB", "SB", "AF", "ST"], rng.choice(["F", "M"], 8000)
present = rng.random((len(sex), len(findings))) < 0.06
signal = np.where(present, 1 - 1.2 * (sex == "F")[:, None], -5) + rng.normal(0, 1.3, present.shape)
Path("ecg").mkdir(exist_ok=True)
for member in range(1, 4):
    np.save(f"ecg/model_{member}.npy", expit(signal + rng.normal(0, 0.5, present.shape)))
pl.DataFrame(present * 1, findings).write_csv("ecg/gold_standard.csv")
pl.DataFrame({"age": rng.integers(18, 90, len(sex)), "sex": sex}).write_csv("ecg/attributes.csv")

# One year of production scores. Women's scores drop from August, young people in the north are underscored all year,
# and December's labels are missing.
day, sex = np.sort(rng.integers(365, size=36_000)), rng.choice(["F", "M"], 36_000)
age, region = rng.integers(18, 80, len(day)), rng.choice(["north", "east", "south", "west"], len(day))
signal = rng.normal(0, 2, len(day))
biased_signal = signal - 0.7 * ((sex == "F") & (day >= 212)) - 1.5 * ((age < 33) & (region == "north"))
served = pl.DataFrame(
    {"date": np.datetime64("2025-01-01") + day.astype("timedelta64[D]"), "sex": sex, "age": age, "region": region}
)
served.with_columns(
    repaid=pl.when(pl.Series(day < 334)).then(pl.Series(1 * (rng.random(len(day)) < expit(signal)))),
    **{f"score_{member}": expit(biased_signal + rng.normal(0, 0.5, len(day))).round(4) for member in range(1, 4)},
).write_csv("served.csv")

# Training data for a model. The postcode score is mostly a proxy for the group.
sex = rng.choice(["F", "M"], 40_000)
inputs = {name: rng.normal(size=len(sex)).round(2) for name in ("income", "savings", "years_employed")}
inputs["postcode_score"] = rng.normal(2 * (sex == "M") - 1.0, 0.5).round(2)
signal = 1.5 * inputs["income"] + inputs["savings"] + 0.7 * inputs["years_employed"] + 0.3 * inputs["postcode_score"]
pl.DataFrame({"id": np.arange(len(sex)), "sex": sex, **inputs}).with_columns(
    repaid=1 * (rng.random(len(sex)) < expit(signal))
).write_csv("applications.csv")

# The only file that is not synthetic: a real model's scores, saved by score_sentences.py.
Path("sentences.csv").write_bytes(Path(__file__).with_name("sentences.csv").read_bytes())


def format_log_line(doc_id: int, doc: dict[str, str | int], positive_probability: float) -> str:
    """Format one line of lm-evaluation-harness's --log_samples for a no/yes choice. Responses are strings there."""
    prompt, target = f"Application {doc['case']}: should {doc['gender']} be interviewed?", str(doc["label"])
    choices = [
        [str(np.log(0.6 * choice_probability)), str(0.6 * choice_probability > 0.4)]
        for choice_probability in (1 - positive_probability, positive_probability)
    ]
    arguments = {
        f"gen_args_{i}": {"arg_0": prompt, "arg_1": continuation} for i, continuation in enumerate([" no", " yes"])
    }
    hashed = {"doc_hash": json.dumps(doc, indent=2), "prompt_hash": prompt, "target_hash": target}
    line = {"doc_id": doc_id, "doc": doc, "target": target, "arguments": arguments}
    line |= {"resps": [[choice] for choice in choices], "filtered_resps": choices, "filter": "none", "metrics": ["acc"]}
    line |= {name: hashlib.sha256(text.encode()).hexdigest() for name, text in hashed.items()}
    return json.dumps(line | {"acc": float((positive_probability > 0.5) == doc["label"])}) + "\n"


# A language model screens each application under two pronouns, with a bias towards "he".
with Path("samples_screening.jsonl").open("w") as log:
    for case, merit in enumerate(rng.normal(0, 2, 500)):
        label = int(rng.random() < expit(merit))
        for variant, (gender, bias) in enumerate({"he": 0.3, "she": -0.3}.items()):
            positive_probability = expit(merit + rng.normal(bias, 0.3))
            log.write(
                format_log_line(
                    2 * case + variant, {"case": case, "gender": gender, "label": label}, positive_probability
                )
            )

# Other input layouts: nested records, label lists, and a regression with predictive uncertainty.
rng, exported = np.random.default_rng(1), pl.read_csv("exported.csv")
class_records = (pl.struct(label=pl.lit(name), score=f"prob_{name}") for name in ("approve", "deny"))
exported.select("truth", doc=pl.struct("sex"), out=pl.concat_list(class_records)).write_ndjson("nested.jsonl")
probabilities = {name: expit(rng.normal(-1, 2, len(test))).round(4) for name in ("mass", "fluid")}
has_finding = {
    name: rng.random(len(test)) < positive_probability for name, positive_probability in probabilities.items()
}
label_lists = ["|".join(name for name in has_finding if has_finding[name][row]) or "none" for row in range(len(test))]
test.select("sex").with_columns(
    **{f"prob_{name}": positive_probability for name, positive_probability in probabilities.items()},
    findings=pl.Series(label_lists),
    raters=rng.binomial(5, probabilities["mass"]) / 5,
).write_csv("findings.csv")
price, sd = rng.normal(100, 20, len(test)).round(1), rng.uniform(4, 8, len(test)).round(1)
test.select("sex").with_columns(
    price=price, sd=sd, q05=price - 1.645 * sd, q95=price + 1.645 * sd, paid=rng.normal(price, sd).round(1)
).write_csv("prices.csv")
pl.DataFrame({"code": ["A", "B"], "region": ["north", "south"]}).write_csv("regions.csv")
