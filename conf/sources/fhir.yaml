# FHIR R4 resources as a bulk export writes them: NDJSON, with one type in each file. A stay is an inpatient Encounter
# that is not part of another of the same patient. The `mimic_` columns are for MIMIC-IV on FHIR, and otherwise blank.
format: tables
type_field: resourceType
tables:
  encounter:
    holds: stays
    paths:
      id: $.id
      updated: &updated $.meta.lastUpdated
      subject: $.subject.reference
      provider: $.serviceProvider.reference
      status: $.status
      start: $.period.start
      end: $.period.end
      disposition:
        - $.hospitalization.dischargeDisposition.coding[0].code
        - $.hospitalization.dischargeDisposition.coding[0].display
        - $.hospitalization.dischargeDisposition.text
      disposition_code: ["$.hospitalization.dischargeDisposition.coding[0].system", "$.hospitalization.dischargeDisposition.coding[0].code"]
    parts:
      subject: &patient_id (\bPatient/|^urn:uuid:)(?P<patient_id>[^/]+)
      provider: (\bOrganization/|\bOrganization\?identifier=(.*\|)?|^urn:uuid:)(?P<organization_id>[^/]+)
    lookups:
      - &admission
        table: encounter
        paths:
          id: $.id
          updated: *updated
          subject: $.subject.reference
          part_of: $.partOf.reference
          status: $.status
          # MIMIC-IV on FHIR gives some admissions the class of an outpatient or emergency visit.
          class:
            - $.class.code
            - $.identifier[?(@.system == 'http://mimic.mit.edu/fhir/mimic/identifier/encounter-hosp')].system
        parts:
          subject: *patient_id
          part_of: &encounter_id (\bEncounter/|^urn:uuid:)(?P<encounter_id>[^/]+)
        key: id
        last_by: updated
        parent: encounter_id
        # A newborn's encounter can be part of the mother's.
        parent_shares: patient_id
        only:
          class: ^(IMP|ACUTE|NONAC|OBSENC|SS)\b|/encounter-hosp$
          status: ^(arrived|triaged|in-progress|onleave|finished|unknown)$
        columns: {admission_id: id, admission_depth: ancestor_depth, admission_patient_id: patient_id}
      - &latest_version
        table: encounter
        paths: {id: $.id, updated: *updated}
        key: id
        last_by: updated
        columns: {latest_id: id, latest_update: updated}
        must_equal: {updated: latest_update}
      - table: patient
        paths:
          id: $.id
          updated: *updated
          gender: $.gender
          birth_date: $.birthDate
          deceased: $.deceasedDateTime
          race: $.extension[?(@.url == 'http://hl7.org/fhir/us/core/StructureDefinition/us-core-race')].extension[?(@.url == 'text')].valueString
        # A FHIR date can lack its day or month.
        parts:
          birth_date: ^(?=(?P<birth_year>\d{4}))(?P<birth_day>\d{4}-\d\d-\d\d)?
          deceased: (?P<death_time>.+T.+)|(?P<death_day>\d{4}-\d\d-\d\d)
        key: id
        by: patient_id
        last_by: updated
        columns: [gender, race, birth_day, birth_year, death_time, death_day]
    only: {admission_depth: ^0$, latest_id: .}
    hospital: organization_id
    stay: id
    patient: patient_id
    start: start
    end: end
    birth: birth_day
    birth_year: birth_year
    sex: gender
    race: race
    disposition: disposition
    # The codes of HL7, and of the US UB-04 claim form.
    died: {disposition: '^(exp|died|expired)\b', disposition_code: 'nubc\S* (20|4[0-2])$'}
    transferred: {disposition: '^(other-hcf|acute hospital)\b', disposition_code: 'nubc\S* 02$'}
    still_admitted: {status: ^(arrived|triaged|in-progress|onleave)$}
    # `death_day` has no UTC offset, so it can be added only with the source's `timezone`.
    death_record: death_time

  encounter_locations:
    holds: locations
    from_table: encounter
    optional: true
    for_each: $.location[*]
    paths:
      id: $.id
      updated: *updated
      status: "@.status"
      start: "@.period.start"
      location: "@.location.reference"
      display: "@.location.display"
    parts:
      location: &location_id (\bLocation/|^urn:uuid:)(?P<location_id>[^/]+)
    lookups:
      - *admission
      - *latest_version
      - &location
        table: location
        optional: true
        paths:
          id: $.id
          updated: *updated
          name: $.name
          description: ["$.type[0].coding[0].code", $.name]
          physical_type: $.physicalType.coding[0].code
          part_of: $.partOf.reference
        key: id
        by: location_id
        last_by: updated
        columns: [name, description]
      - {<<: *location, only: {physical_type: ^bd$}, columns: {bed: name}}
      - <<: *location
        parts: {part_of: *location_id}
        parent: location_id
        only: {physical_type: ^wa$}
        columns: {ward: name, ward_description: description}
    # Without its start, a location may be the last of the stay.
    only: {admission_id: ., latest_id: ., start: .}
    unless: {status: ^(planned|reserved)$}
    stay: admission_id
    beyond_stays: true
    start: start
    unit: [ward, name, display]
    bed: bed
    care:
      column: [ward_description, description, display]
      settings:
        nicu: \b(ped)?nicu\b|neonatal.*(intensive|critical|\bicu\b)
        icu: intensive|critical care|coronary care|icu\b|\bccu\b
        other: emergency|operat|theatre|recovery|\b(er|ed|etu|pacu)\b
        unknown: ^(unknown|bed|room)\b
        ward: .

  observation:
    holds: measurements
    for_each: [$, "$.component[*]"]
    paths:
      subject: $.subject.reference
      encounter: $.encounter.reference
      status: $.status
      focus: $.focus[0]
      effective_time: $.effectiveDateTime
      effective_instant: $.effectiveInstant
      effective_end: $.effectivePeriod.end
      effective_start: $.effectivePeriod.start
      issued: $.issued
      category_and_code:
        - $.category[*].coding[?(@.code == 'vital-signs')].code
        - "@.code.coding[?(@.code == '2708-6')].code"
        - "@.code.coding[?(@.code == '59408-5')].code"
      loinc: "@.code.coding[?(@.system == 'http://loinc.org')].code"
      mimic_item:
        - "@.code.coding[?(@.system == 'http://mimic.mit.edu/fhir/mimic/CodeSystem/mimic-d-items')].code"
        - "@.code.coding[?(@.system == 'http://mimic.mit.edu/fhir/mimic/CodeSystem/mimic-d-labitems')].code"
      local_code: ["@.code.coding[0].system", "@.code.coding[0].code"]
      quantity: ["@.valueQuantity.comparator", "@.valueQuantity.value"]
      integer: "@.valueInteger"
      text: "@.valueString"
      concept_text: "@.valueCodeableConcept.text"
      concept_display: "@.valueCodeableConcept.coding[0].display"
      unit_code: "@.valueQuantity.code"
      unit_text: "@.valueQuantity.unit"
    parts:
      <<: &references {subject: *patient_id, encounter: *encounter_id}
      # As a vital sign, the code of arterial oxygen saturation means pulse oximetry.
      category_and_code: (?P<oximetry>vital-signs 2708-6|59408-5)
    # A row of any other encounter, of another patient's, or of none, is assigned by its patient and time.
    <<: &in_the_stay {stay: admission_id, patient: patient_id, beyond_stays: true}
    lookups:
      - &admission_of_row {<<: *admission, by: encounter_id, must_equal: {patient_id: admission_patient_id}}
    only: {status: ^(preliminary|final|amended|corrected|unknown)$}
    # With a `focus`, it describes someone else, such as a fetus.
    unless: {focus: .}
    observed: [effective_time, effective_instant, effective_end, effective_start]
    available: issued
    available_is_optional: true
    code: [oximetry, loinc, mimic_item, local_code]
    value: [quantity, integer, text, concept_text, concept_display]
    unit: [unit_code, unit_text]
    standard_codes: true
    codes:
      extends: mimic_items
      spo2: ^(vital-signs 2708-6|220277)$
      coma_eye: ^(9267-6|220739)$
      coma_verbal: ^(9270-0|223900)$
      coma_motor: ^(9268-4|223901)$
      oxygen_flow: ^(3151-8|223834)$
      urine_output: ^2265(57|58|59|60|61|63|64|65|67|84)$
    events: {culture: ^(600-7|17928-3|17934-1|630-4|6463-4)$}

  MedicationAdministration:
    holds: drug_orders
    optional: true
    paths:
      <<: &medication_paths
        subject: $.subject.reference
        status: $.status
        medication: $.medicationReference.reference
        written_name:
          - $.medicationCodeableConcept.text
          - $.medicationCodeableConcept.coding[0].display
          - $.medicationReference.display
          - $.contained[?(@.resourceType == 'Medication')].code.text
          - $.contained[?(@.resourceType == 'Medication')].code.coding[0].display
        medication_code: $.medicationCodeableConcept.coding[0].code
      encounter: $.context.reference
      time: $.effectiveDateTime
      start: $.effectivePeriod.start
      end: $.effectivePeriod.end
      route: [$.dosage.route.text, "$.dosage.route.coding[0].display"]
      route_code: $.dosage.route.coding[0].code
      rate: $.dosage.rateQuantity.value
      rate_units: [$.dosage.rateQuantity.code, $.dosage.rateQuantity.unit]
      mimic_action: $.dosage.method.coding[?(@.system == 'http://mimic.mit.edu/fhir/mimic/CodeSystem/mimic-medication-method')].code
      mimic_formulary_code: $.medicationCodeableConcept.coding[?(@.system == 'http://mimic.mit.edu/fhir/mimic/CodeSystem/mimic-medication-formulary-drug-cd')].code
    parts:
      <<: *references
      medication: &medication_id (\bMedication/|^urn:uuid:)(?P<medication_id>[^/]+)
      rate_units: ^(?P<rate_unit>\S+)
    <<: *in_the_stay
    lookups:
      - *admission_of_row
      - &medication
        table: medication
        optional: true
        paths:
          id: $.id
          updated: *updated
          name:
            - $.code.text
            - $.code.coding[0].display
            - $.ingredient[0].itemCodeableConcept.text
            - $.ingredient[0].itemCodeableConcept.coding[0].display
            - $.identifier[?(@.system == 'http://mimic.mit.edu/fhir/mimic/CodeSystem/mimic-medication-name')].value
            - $.identifier[?(@.system == 'http://mimic.mit.edu/fhir/mimic/identifier/medication-mix')].value
          mimic_formulary_code: $.identifier[?(@.system == 'http://mimic.mit.edu/fhir/mimic/CodeSystem/mimic-medication-formulary-drug-cd')].value
        key: id
        by: medication_id
        last_by: updated
        columns: {medication_name: name}
      - {<<: *medication, key: mimic_formulary_code, by: mimic_formulary_code, columns: {mimic_name: name}}
    only: {status: ^(in-progress|on-hold|completed|stopped|unknown)$}
    unless: {mimic_action: \bnot\b|\bhold\b|flushed|stopped}
    drug: [medication_name, mimic_name, written_name, medication_code]
    route: [route, route_code]
    start: [time, start]
    stop: end
    ongoing: {end: ., status: ^in-progress$}
    rate: rate
    rate_unit: rate_unit

  MedicationRequest:
    holds: drug_orders
    optional: true
    paths:
      <<: *medication_paths
      encounter: $.encounter.reference
      intent: $.intent
      category: $.category[*].coding[?(@.system == 'http://terminology.hl7.org/CodeSystem/medicationrequest-category')].code
      is_prohibition: $.doNotPerform
      as_needed: ["$.dosageInstruction[0].asNeededBoolean", "$.dosageInstruction[0].asNeededCodeableConcept"]
      authored: $.authoredOn
      start: $.dosageInstruction[0].timing.repeat.boundsPeriod.start
      end: $.dosageInstruction[0].timing.repeat.boundsPeriod.end
      valid_from: $.dispenseRequest.validityPeriod.start
      valid_until: $.dispenseRequest.validityPeriod.end
      period: $.dosageInstruction[0].timing.repeat.period
      schedule: $.dosageInstruction[0].timing.code.coding[0].code
      rate: $.dosageInstruction[0].doseAndRate[0].rateQuantity.value
      route: ["$.dosageInstruction[0].route.text", "$.dosageInstruction[0].route.coding[0].display"]
      route_code: $.dosageInstruction[0].route.coding[0].code
    parts: {<<: *references, medication: *medication_id}
    <<: *in_the_stay
    lookups: [*admission_of_row, *medication]
    only: {status: ^(active|on-hold|completed|stopped|unknown)$, intent: order$}
    unless:
      category: ^(outpatient|community|discharge)$
      is_prohibition: ^true$
      as_needed: ^(?!false$)
      schedule: \bprn\b
    drug: [medication_name, written_name, medication_code]
    route: [route, route_code]
    start: [start, valid_from, authored]
    stop: [end, valid_until]
    available: [authored, start, valid_from]
    ongoing: {period: ., rate: ., schedule: '^(?!once|1x|stat|now|asdir)'}
