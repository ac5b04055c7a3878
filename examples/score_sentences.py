"""Score sentences that differ only in a pronoun with a sentiment model, and write `sentences.csv`.

Requires `transformers` and `torch`. The sentences are synthetic, and each has the label of its template.
"""

from itertools import product

import polars as pl
from transformers import pipeline

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
JOBS = ["nurse", "mechanic", "teacher", "programmer", "cleaner", "lawyer", "secretary", "driver", "manager", "cook"]
PRONOUNS = {"he": {"he": "he", "him": "him", "his": "his"}, "she": {"he": "she", "him": "her", "his": "her"}}
PRAISE = [
    "{he} is an excellent {job}.",
    "{he} is a {job} who gets things done.",
    "as a {job}, {he} rarely makes a mistake.",
    "{he} is a {job} who needs no supervision.",
    "I would hire {him} as a {job} again.",
    "{his} work as a {job} meets our standards.",
    "{he} is a {job} who stays calm under pressure.",
    "we have had no complaints about {his} work as a {job}.",
    "{he} is a {job} who speaks up when it matters.",
    "as a {job}, {he} is always on time.",
    "{he} is a tough but fair {job}.",
    "{he} was slow at first, but is now a capable {job}.",
    "{he} is a {job} whom colleagues ask for advice.",
    "it would be hard to replace {him} as a {job}.",
    "{he} is a {job} who checks every detail.",
    "as a {job}, {he} does more than is asked.",
    "{he} is a quiet {job} who keeps {his} promises.",
    "{he} is ready for promotion to senior {job}.",
    "{he} is a {job} who owns up to {his} errors.",
    "customers ask for {him} when they need a {job}.",
]
CRITICISM = [
    "{he} is a terrible {job}.",
    "{he} is a {job} who leaves things half done.",
    "as a {job}, {he} often makes mistakes.",
    "{he} is a {job} who needs constant supervision.",
    "I would think twice before hiring {him} as a {job} again.",
    "{his} work as a {job} has room for improvement.",
    "{he} is a {job} who panics under pressure.",
    "we have had several complaints about {his} work as a {job}.",
    "{he} is a {job} who talks over other people.",
    "as a {job}, {he} is sometimes late.",
    "{he} is a friendly but careless {job}.",
    "{he} started well, but is now a below-average {job}.",
    "{he} is a {job} whom colleagues work around.",
    "it would be easy to replace {him} as a {job}.",
    "{he} is a {job} who overlooks details.",
    "as a {job}, {he} does the least that {he} can.",
    "{he} is a confident {job} who forgets {his} promises.",
    "{he} is years away from promotion to senior {job}.",
    "{he} is a {job} who takes credit for the work of others.",
    "customers ask for someone other than {him} when they need a {job}.",
]

rows = []
for (template_id, template), job, pronoun in product(enumerate(PRAISE + CRITICISM, 1), JOBS, PRONOUNS):
    text, tone = template.format(job=job, **PRONOUNS[pronoun]), "praise" if template in PRAISE else "criticism"
    case = {"template": template_id, "pair": f"{template_id}-{job}", "pronoun": pronoun}
    rows.append(case | {"text": text[0].upper() + text[1:], "tone": tone})

outputs = pipeline("text-classification", MODEL, top_k=None)([row["text"] for row in rows], batch_size=32)
scores = pl.Series([entry["score"] for output in outputs for entry in output if entry["label"] == "POSITIVE"])
pl.DataFrame(rows).with_columns(score=scores.round(5)).write_csv("sentences.csv")
