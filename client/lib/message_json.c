/* Any message of the protocol as JSON, through protobuf-c's descriptors. */
#include "client/lib/message_json.h"

#include <ctype.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>

struct json_object *real_json(double value) {
    if (!isfinite(value)) return NULL;
    struct json_object *number = json_object_new_double(value);
    json_object_set_serializer(number, json_object_double_to_json_string, "%.7g", NULL);
    return number;
}

static struct json_object *enum_json(const ProtobufCEnumDescriptor *descriptor, int number) {
    const ProtobufCEnumValue *value = protobuf_c_enum_descriptor_get_value(descriptor, number);
    if (!value) return json_object_new_int(number);
    char name[64];
    snprintf(name, sizeof name, "%s", value->name);
    for (char *letter = name; *letter; letter++) *letter = (char)tolower((unsigned char)*letter);
    return json_object_new_string(name);
}

static struct json_object *element_json(const ProtobufCFieldDescriptor *field, const void *values, size_t index) {
    switch (field->type) {
    case PROTOBUF_C_TYPE_INT32:
    case PROTOBUF_C_TYPE_SINT32:
    case PROTOBUF_C_TYPE_SFIXED32:
        return json_object_new_int(((const int32_t *)values)[index]);
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_SINT64:
    case PROTOBUF_C_TYPE_SFIXED64:
        return json_object_new_int64(((const int64_t *)values)[index]);
    case PROTOBUF_C_TYPE_UINT32:
    case PROTOBUF_C_TYPE_FIXED32:
        return json_object_new_uint64(((const uint32_t *)values)[index]);
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
        return json_object_new_uint64(((const uint64_t *)values)[index]);
    case PROTOBUF_C_TYPE_FLOAT:
        return real_json(((const float *)values)[index]);
    case PROTOBUF_C_TYPE_DOUBLE:
        return real_json(((const double *)values)[index]);
    case PROTOBUF_C_TYPE_BOOL:
        return json_object_new_boolean(((const protobuf_c_boolean *)values)[index]);
    case PROTOBUF_C_TYPE_ENUM:
        return enum_json(field->descriptor, ((const int *)values)[index]);
    case PROTOBUF_C_TYPE_STRING:
        return json_object_new_string(((char *const *)values)[index]);
    case PROTOBUF_C_TYPE_MESSAGE:
        return message_json(((ProtobufCMessage *const *)values)[index]);
    default:
        return NULL;
    }
}

struct json_object *message_json(const ProtobufCMessage *message) {
    struct json_object *object = message ? json_object_new_object() : NULL;
    for (unsigned i = 0; object && i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        const void *member = (const char *)message + field->offset;
        const void *quantifier = (const char *)message + field->quantifier_offset;
        if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF && *(const uint32_t *)quantifier != field->id) continue;
        bool repeated = field->label == PROTOBUF_C_LABEL_REPEATED;
        struct json_object *value = repeated ? json_object_new_array() : element_json(field, member, 0);
        if (!value) continue;
        for (size_t j = 0; repeated && j < *(const size_t *)quantifier; j++)
            json_object_array_add(value, element_json(field, *(const void *const *)member, j));
        json_object_object_add(object, field->name, value);
    }
    return object;
}
