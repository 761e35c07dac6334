# Maps the fields of Sigma's Linux rules to those of execbroker's OCSF events.
name: execbroker
priority: 20
transformations:
  - type: field_name_mapping
    rule_conditions: [{ type: logsource, category: process_creation }]
    mapping:
      # A rule may name the file or the link to it: `sh` is often `dash`.
      Image: [process.file.path, process.xattributes.path]
      CommandLine: process.cmd_line
      CurrentDirectory: process.xattributes.cwd
      User: process.user.name
      ProcessId: process.pid
      Hashes: process.file.hashes.0.value
      sha256: process.file.hashes.0.value
      ParentImage: [process.parent_process.file.path, process.parent_process.xattributes.path]
      ParentCommandLine: process.parent_process.cmd_line
      ParentUser: process.parent_process.user.name
      ParentProcessId: process.parent_process.pid
      Computer: device.hostname

  # The text around a hash, as in `Hashes|contains: SHA256=...`, is not in the event.
  - type: replace_string
    regex: "SHA256="
    replacement: ""
    field_name_conditions: [{ type: include_fields, fields: [process.file.hashes.0.value] }]

  # Every connection is outbound.
  - type: drop_detection_item
    field_name_conditions: [{ type: include_fields, fields: [Initiated] }]
    detection_item_conditions: [{ type: match_string, cond: any, pattern: "true" }]

  - type: field_name_mapping
    rule_conditions: [{ type: logsource, category: file_rename }]
    mapping:
      SourceFilename: file.path
      TargetFilename: file_result.path

  # What is left belongs to connections and files, whose program is the event's actor.
  - type: field_name_mapping
    mapping:
      Image: [actor.process.file.path, actor.process.xattributes.path]
      CommandLine: actor.process.cmd_line
      User: actor.user.name
      ProcessId: actor.process.pid
      ParentImage:
        [actor.process.parent_process.file.path, actor.process.parent_process.xattributes.path]
      ParentCommandLine: actor.process.parent_process.cmd_line
      Computer: device.hostname
      DestinationHostname: dst_endpoint.hostname
      DestinationIp: dst_endpoint.ip
      DestinationPort: dst_endpoint.port
      Protocol: connection_info.protocol_name
      TargetFilename: file.path

  - type: add_condition
    rule_conditions: [{ type: logsource, category: process_creation }]
    conditions: { type_uid: 100701 }
  - type: add_condition
    rule_conditions: [{ type: logsource, category: network_connection }]
    conditions: { type_uid: [400101, 400105] }
  # Sigma's file_event is a file that is created or overwritten.
  - type: add_condition
    rule_conditions: [{ type: logsource, category: file_event }]
    conditions: { type_uid: [100101, 100103] }
  - type: add_condition
    rule_conditions: [{ type: logsource, category: file_change }]
    conditions: { type_uid: [100103, 100107] }
  - type: add_condition
    rule_conditions: [{ type: logsource, category: file_delete }]
    conditions: { type_uid: 100104 }
  - type: add_condition
    rule_conditions: [{ type: logsource, category: file_rename }]
    conditions: { type_uid: 100105 }
