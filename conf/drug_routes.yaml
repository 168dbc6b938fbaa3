# Rules for non-systemic orders, which do not count for their drug's class. Model-labelled; not reviewed by a pharmacist.
# Patterns match whole words of the drug's name and route, in lower case with spaces for punctuation.

# `words` always identify the route; `forms` only without `injection_words` or `systemic_words`;
# `codes` only as the whole of a route column.
# The route is the proper one for its `classes` and `drugs`, which therefore count.
routes:
  eye_or_ear:
    words: eyes?|ears?|(eye|ear)drops?|oph|opht|ophth\w*|opth\w*|ocular|intraocular|intracameral|intravitreal|\w*conjunctival|otic|auricular
    forms: drops?|gtts
    codes: (o ?[udsp]|a ?[uds]|ot)( (both|left|right))?
    drugs: [multivitamin, cholecalciferol, ferrous sulfate]
  skin_or_mucosa:
    words: top(?! up)|topl|topical\w*|(?<!sub )cutaneous|ha?emorrhoid\w*|vaginal\w*|mouthwash|rinse|swish|swab
    forms: oint|ointment|cream|crm|lotion|gel|jelly|paste|shampoo|foam
    codes: tp|ex|ext|external|vg|pv|mt
    classes: [topical_antiseptics, local_anaesthetics, nitrates]
    drugs: [nystatin, fentanyl, clonidine, scopolamine]
  nose:
    words: nasal(?! (gastr|duoden|jejun|tube))\w*|intranasal\w*|nose|nostrils?|nares?
    forms: spray
    codes: in|nu|nas|ns
    classes: [decongestants, inhaled_corticosteroids, topical_antiseptics, local_anaesthetics, nitrates, strong_opioids,
              opioid_antagonists, benzodiazepines, alpha_2_sedatives, dissociative_anaesthetics]
    drugs: [desmopressin, glucagon]
  airway:
    words: neb|nebs|nebu\w*|inh|inhl|inhal\w*|aerosol\w*|mdi|hfa|svn
    codes: ih|nb|resp|respiratory|ippb
    drugs: [isoniazid]
    classes: [short_acting_bronchodilators, long_acting_bronchodilators, inhaled_anticholinergics, inhaled_corticosteroids,
              inhaled_anaesthetics, pulmonary_vasodilators, mucolytics, surfactants, respiratory_antivirals]
  line_or_cavity:
    words: flush\w*|(?<!saline )lock|hep ?lock|dwell|irr|irrig\w*|intracath\w*|intra cathet\w*|intravesical|catheter clearance|cathflo
  infiltration:
    words: infiltrat\w*|intradermal|dental|perineural|nerve block|intra ?articular|intralesional
    codes: local
    classes: [local_anaesthetics]

injection_words: iv|ivp|ivpb|intraven\w*|inj|inject\w*|infusion|drip
systemic_words: po|oral\w*|buccal|sublingual|rectal|caps?|capsules?|tabs?|tablets?

# Per-drug exclusions: mixed with a local anaesthetic, poorly absorbed by the route, or part of another drug's name.
# Only `injection_words` override these `forms`.
exclusions:
  - drugs: [epinephrine, adrenaline]
    words: \w+caine|racemic
  - drugs: [phenylephrine]
    words: \w+caine|tropicamide|cyclopentolate|po|oral\w*|tabs?|tablets?|syrup|elixir|pr|rectal\w*|supp|suppositor\w*
  - drugs: [vancomycin, gentamicin, tobramycin, colistin]
    forms: po|oral\w*|enteral|ng|ngt|peg|tube|pr|rectal\w*|enema|caps?|capsules?
  - drugs: [angiotensin, angiotensin ii]
    words: converting|receptors?|blockers?|inhibitors?|antagonists?
