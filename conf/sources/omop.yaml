# The OMOP Common Data Model, 5.3 and 5.4, with its `concept` table. A stay is an inpatient visit.
format: tables
ignore: [concept_ancestor, concept_class, concept_relationship, concept_synonym, concept_cpt4]
# Athena writes its vocabulary without quoting.
unquoted: [concept]
tables:
  visit_occurrence:
    holds: stays
    # Inpatient Visit; Emergency Room and Inpatient Visit; Inpatient Hospital; Intensive Care; Hospital. OHDSI's
    # conversion of MIMIC codes admissions as Emergency Room - Hospital and Observation Room too.
    only: {visit_concept_id: ^(9201|262|8717|32037|38004515|8870|581385)$}
    lookups:
      - {table: person, key: person_id, columns: [gender_concept_id, race_source_value, year_of_birth, birth_datetime],
         optional_columns: [race_source_value, birth_datetime]}
      - {table: death, key: person_id, columns: [death_datetime, death_date], first_by: death_date,
         optional_columns: [death_datetime]}
      # A care site can be a ward, so the hospital is its location, where `care_site` lists it.
      - {table: care_site, key: care_site_id, columns: [location_id], optional: true, optional_columns: [location_id],
         default_to_key: true}
    hospital: location_id
    stay: visit_occurrence_id
    patient: person_id
    start: [visit_start_datetime, visit_start_date]
    end: [visit_end_datetime, visit_end_date]
    midnight_is_a_date: true
    birth: birth_datetime
    birth_year: year_of_birth
    sex: gender_concept_id
    sexes: {female: ^8532$, male: ^8507$}
    race: race_source_value
    died: {discharged_to_concept_id: &patient_died ^4216643$, discharge_to_concept_id: *patient_died}
    death_record: [death_datetime, death_date]
    # Still patient.
    still_admitted: {visit_type_concept_id: ^32220$}
    # Inpatient Visit; Inpatient Hospital; Hospital; General Acute Care Hospital.
    transferred: {discharged_to_concept_id: &hospital ^(9201|8717|38004515|38004279)$, discharge_to_concept_id: *hospital}
    optional_columns:
      [discharged_to_concept_id, discharge_to_concept_id, visit_type_concept_id, care_site_id, visit_start_datetime,
       visit_end_datetime]

  # OMOP has no reporting time, so laboratory results take `laboratory_delay_minutes`.
  measurement:
    holds: measurements
    <<: &in_the_visit
      {stay: visit_occurrence_id, only: {visit_occurrence_id: .}, beyond_stays: true, midnight_is_a_date: true}
    blanks: {unit_concept_id: ^0$}
    lookups:
      - {table: concept, key: concept_id, by: measurement_concept_id, columns: {loinc: concept_code}, only: {vocabulary_id: ^LOINC$}}
      - {table: concept, key: concept_id, by: unit_concept_id, columns: {ucum: concept_code}, only: {vocabulary_id: ^UCUM$}}
    observed: [measurement_datetime, measurement_date]
    code: loinc
    value: [value_as_number, value_source_value]
    unit: [ucum, unit_source_value]
    optional_columns: [measurement_datetime, value_source_value, unit_source_value]
    standard_codes: true

  drug_exposure:
    holds: drug_orders
    <<: *in_the_visit
    optional: true
    lookups:
      - {table: concept, key: concept_id, by: drug_concept_id, columns: {drug: concept_name}, only: {vocabulary_id: ^RxNorm}}
      - {table: concept, key: concept_id, by: route_concept_id, columns: {route: concept_name}, only: {domain_id: ^Route$}}
    drug: [drug, drug_source_value]
    route: [route, route_source_value]
    optional_columns:
      [route_concept_id, route_source_value, drug_source_value, drug_exposure_start_datetime, drug_exposure_end_datetime]
    start: [drug_exposure_start_datetime, drug_exposure_start_date]
    stop: [drug_exposure_end_datetime, drug_exposure_end_date]

  visit_detail:
    holds: locations
    <<: *in_the_visit
    optional: true
    lookups:
      - {table: concept, key: concept_id, by: visit_detail_concept_id, columns: {unit: concept_name},
         only: {domain_id: ^(Visit|Place of Service)$}}
      - {table: care_site, key: care_site_id, columns: [care_site_name], optional: true, optional_columns: [care_site_name]}
    optional_columns: [care_site_id, visit_detail_start_datetime]
    start: [visit_detail_start_datetime, visit_detail_start_date]
    unit: [care_site_name, unit]
    care:
      column: [unit, care_site_name]
      settings:
        nicu: \bnicu\b|neonatal.*(intensive|critical|\bicu\b)
        icu: intensive|critical care|coronary care|\b[a-z]{0,2}icu\b
        other: emergency|operat|recovery|\bpacu\b|surgical center
        ward: .
