# The protocol's generated code, and the C that the daemon and the clients share.
PROTO_ARCHIVE := $(BUILD)/obj/proto.a
$(PROTO_ARCHIVE): $(call objects,$(call sources,proto))
